// Says whether this build on this device gives the results that quant-ncnn measured, and times it.
//
// usage: check [FOLDER]   The folder has model.param and model.bin. By default it is this one.
//        check -i         Serves `quant-ncnn verify --on`, which adds that option itself.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>

#include <cpu.h>

#include "model.h"

namespace quantmodel {

int serve();

namespace {

constexpr int kFailed = 1, kDiffers = 3;
constexpr double kTimedSeconds = 2;

uint32_t scattered(size_t i) { return static_cast<uint32_t>(i) * 2654435761u; }

// The built-in inputs, which are made by a rule and hold nothing of anyone's.
struct Trial {
    std::vector<uint8_t> pixels;
    Picture picture;
    std::vector<Tensor> tensors;

    explicit Trial(const Test& test) {
        for (int y = 0; y < test.height; y++) {
            for (int x = 0; x < test.width; x++) {
                const int red = x * 255 / test.width, green = (x / 24 + y / 24) % 2 * 160 + y % 64;
                for (int level : {red, green, (x * x + y * y) / 97})
                    pixels.push_back(static_cast<uint8_t>(level));
            }
        }
        picture = {pixels.data(), pixels.size(), test.width, test.height};
        for (const TestInput& input : test.inputs) {
            size_t count = 1;
            for (int size : input.shape) count *= size;
            tensors.push_back({input.name, input.shape, std::vector<float>(count)});
            for (size_t i = 0; i < count; i++) {
                tensors.back().values[i] =
                    input.low + (input.high - input.low) * (scattered(i) >> 24) / 255;
            }
        }
    }

    bool run(Model& model, Result& result) const {
        model.reset();
        return pixels.empty() ? model.run(tensors, result) : model.run(picture, result);
    }
};

// The root mean square of the differences, at the places from which `expected` was taken.
double miss(const std::vector<float>& expected, const std::vector<float>& values) {
    if (values.size() < expected.size()) return HUGE_VAL;
    double sum = 0;
    for (size_t i = 0; i < expected.size(); i++) {
        sum +=
            std::pow(values[values.size() == expected.size() ? i : scattered(i) % values.size()] -
                         expected[i],
                     2);
    }
    return std::sqrt(sum / expected.size());
}

bool report(const std::string& what, double found, double tolerance) {
    const bool is_right = found <= tolerance;
    std::printf("%-9s %s is off by %.3g, and may be by %.3g\n", is_right ? "right" : "WRONG",
                what.c_str(), found, tolerance);
    return is_right;
}

int failed(const Model& model) {
    std::fprintf(stderr, "Error: %s\n", model.error().c_str());
    return kFailed;
}

int compare(const std::string& folder, const Trial& trial) {
    Spec spec = settings();
    spec.task = Task();
    spec.outputs.assign(spec.test.expected.size(), Port());
    for (size_t i = 0; i < spec.outputs.size(); i++) {
        spec.outputs[i].name = spec.outputs[i].blob = spec.test.expected[i].blob;
        spec.outputs[i].shape = {-1};
    }
    Model model(spec);
    Result result;
    if (!model.load(folder) || !trial.run(model, result)) return failed(model);
    bool is_right = true;
    if (Tensor input; !trial.pixels.empty() && model.prepare(trial.picture, input)) {
        const float level = 1 / *std::min_element(spec.photos.std.begin(), spec.photos.std.end());
        is_right = report("the picture's tensor", miss(spec.test.prepared, input.values), level);
    }
    for (size_t i = 0; i < spec.outputs.size(); i++) {
        const Expected& expected = spec.test.expected[i];
        is_right &= report("the blob " + expected.blob,
                           miss(expected.values, result.tensors[i].values), expected.tolerance);
    }
    return is_right ? 0 : kDiffers;
}

template <typename Work> double median_milliseconds(Work work) {
    using Clock = std::chrono::steady_clock;
    std::vector<double> times;
    for (double total = 0; times.size() < 3 || (total < kTimedSeconds && times.size() < 50);) {
        const Clock::time_point start = Clock::now();
        work();
        times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
        total += times.back();
    }
    std::sort(times.begin(), times.end());
    return 1000 * times[times.size() / 2];
}

int time_on(int threads, const std::string& folder, const Trial& trial) {
    Model model;
    Result result;
    model.options().num_threads = threads;
    if (!model.load(folder) || !trial.run(model, result)) return failed(model);
    const double taken = median_milliseconds([&] { trial.run(model, result); });
    std::printf("%-9s %.2f ms on %d thread%s\n", "time", taken, threads, threads == 1 ? "" : "s");
    return 0;
}

int check(const std::string& folder) {
    const Trial trial(settings().test);
    std::printf("%-9s %s\n", "ncnn", NCNN_VERSION_STRING);
    const int status = compare(folder, trial), cores = ncnn::get_cpu_count();
    if (status == kFailed || time_on(1, folder, trial) ||
        (cores > 1 && time_on(cores, folder, trial))) {
        return kFailed;
    }
    std::puts(status ? "This build gives other results. `quant-ncnn verify` finds the layer."
                     : "This build gives the results that were measured.");
    return status;
}

} // namespace
} // namespace quantmodel

int main(int count, char** words) {
    if (count > 1 && std::string(words[count - 1]) == "-i") return quantmodel::serve();
    if (count > 2 || (count == 2 && words[1][0] == '-')) {
        std::fputs("usage: check [FOLDER], with model.param and model.bin in that folder\n",
                   stderr);
        return 2;
    }
    return quantmodel::check(count == 2 ? words[1] : ".");
}

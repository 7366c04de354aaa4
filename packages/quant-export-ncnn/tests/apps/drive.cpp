// An application for the tests. Each line of its input is a request, and gets a line of JSON.
//
// usage: drive FOLDER files|memory
//   picture FILE WIDTH HEIGHT FORMAT STRIDE
//   tensors FILE (NAME RANK SIZE...)...
//   time FILE WIDTH HEIGHT FORMAT STRIDE
//   reset
// The outputs' values go to FILE.out, and a picture's tensor to FILE.in.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>

#include "model.h"
#include "steps.h"

using namespace quantmodel;

std::string contents(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

void save(const std::string& path, const std::vector<Tensor>& tensors) {
    std::ofstream file(path, std::ios::binary);
    for (const Tensor& x : tensors) {
        file.write(reinterpret_cast<const char*>(x.values.data()), 4 * x.values.size());
    }
}

template <typename Item> void print(const std::vector<Item>& items);
template <typename Number> void print(const Number& x) { std::cout << x; }
void print(const std::string& text) { print(std::vector<int>(text.begin(), text.end())); }
void print(const Mask& mask);
void print(const Class& x);
void print(const Point& x);
void print(const Box& x);
void print(const Tensor& x);

template <typename... Items> void print_all(const Items&... items) {
    int index = 0;
    ((std::cout << (index++ ? ',' : '['), print(items)), ...);
    std::cout << ']';
}

template <typename Item> void print(const std::vector<Item>& items) {
    std::cout << '[';
    for (const Item& x : items) std::cout << (&x == items.data() ? "" : ","), print(x);
    std::cout << ']';
}

void print(const Mask& x) { print_all(x.height, x.left, x.top, x.right, x.bottom, x.values); }
void print(const Class& x) { print_all(x.index, x.name, x.score); }
void print(const Point& x) { print_all(x.x, x.y, x.score); }
void print(const Tensor& x) { print_all(x.name, x.shape); }
void print(const Box& x) {
    print_all(Class(x), x.left, x.top, x.right, x.bottom, x.angle, x.points, x.mask);
}

template <typename Work> double seconds(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The seconds of a whole run, and of the steps before and after the network.
void print_times(Model& model, const Picture& picture) {
    const Spec spec = settings();
    std::vector<std::vector<double>> times;
    Result result;
    for (Tensor input; times.size() < 31;) {
        const double whole = seconds([&] { model.run(picture, result); });
        const double before = seconds([&] { model.prepare(picture, input); });
        result.boxes.clear();
        const Placement placement = place(spec.photos, picture.width, picture.height);
        const double after = seconds([&] { decode(spec.task, {&input}, placement, result); });
        times.push_back({whole, before, after});
    }
    print(times);
}

std::vector<Tensor> read_tensors(std::istream& words, const std::string& bytes) {
    std::vector<Tensor> tensors;
    size_t start = 0, rank = 0;
    for (std::string name; words >> name >> rank;) {
        Tensor& x = tensors.emplace_back(Tensor{name, std::vector<int>(rank), {}});
        size_t count = 1;
        for (int& size : x.shape) words >> size, count *= size;
        x.values.resize(count);
        std::copy_n(bytes.data() + start, 4 * count, reinterpret_cast<char*>(x.values.data()));
        start += 4 * count;
    }
    return tensors;
}

int main(int, char** given) {
    const std::string folder = given[1], weights = contents(folder + "/model.bin");
    const std::vector<uint8_t> bin(weights.begin(), weights.end());
    Model model;
    model.options().num_threads = 1;
    std::cout.precision(9);
    if (given[2] == std::string("files")
            ? !model.load(folder)
            : !model.load(contents(folder + "/model.param"), bin.data(), bin.size())) {
        print_all(model.error());
        return 0;
    }
    for (std::string line, kind, path; std::getline(std::cin, line); std::cout << std::endl) {
        std::istringstream words(line);
        words >> kind >> path;
        if (kind == "reset") {
            model.reset();
            continue;
        }
        const std::string bytes = contents(path);
        const std::vector<uint8_t> pixels(bytes.begin(), bytes.end());
        Picture picture{pixels.data(), pixels.size()};
        Result x;
        if (int format = 0; kind != "tensors") {
            words >> picture.width >> picture.height >> format >> picture.stride;
            picture.format = static_cast<Format>(format);
        }
        if (kind == "time") {
            print_times(model, picture);
        } else if (kind == "picture" ? model.run(picture, x)
                                     : model.run(read_tensors(words, bytes), x)) {
            print_all(x.classes, x.boxes, x.mask, x.embedding, x.tensors);
            save(path + ".out", x.tensors);
            if (Tensor input; kind == "picture" && model.prepare(picture, input)) {
                save(path + ".in", {input});
            }
        } else {
            print_all(model.error());
        }
    }
}

// Runs the models that `quant-ncnn verify --on` sends to the standard input.
//
// A request is a line with its name, the seconds that it may take and the size of each item, and
// then those items. A reply is the same, with "ok" or "error" for its name and no seconds.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include <sys/utsname.h>
#include <unistd.h>

#include <layer.h>
#include <net.h>

namespace quantmodel {
namespace {

using Items = std::vector<std::string>;
constexpr size_t kMostBytes = size_t{1} << 30;
constexpr unsigned kGraceSeconds = 5;
constexpr char kGreeting[] = "\0quant-ncnn guest\n";

struct Reply {
    const char* status;
    Items items;
};

Reply refused(const std::string& why) { return {"error", {why}}; }

// The shape starts with the batch. Integers pass as the floats that have their bits.
bool to_mat(const std::string& shape, const std::string& values, ncnn::Mat& mat) {
    std::istringstream words(shape);
    std::vector<int> n;
    double count = 1;
    for (int size; words >> size && size >= 0; count *= size) n.push_back(size);
    if (n.size() < 2 || n.size() > 5 || n[0] != 1 || count * sizeof(float) != values.size())
        return false;
    mat = n.size() == 2   ? ncnn::Mat(n[1])
          : n.size() == 3 ? ncnn::Mat(n[2], n[1])
          : n.size() == 4 ? ncnn::Mat(n[3], n[2], n[1])
                          : ncnn::Mat(n[4], n[3], n[2], n[1]);
    for (int c = 0; c < mat.c && !mat.empty(); c++) {
        std::memcpy(mat.channel(c), values.data() + values.size() / mat.c * c,
                    values.size() / mat.c);
    }
    return true;
}

void add_output(const ncnn::Mat& whole, Items& items) {
#if NCNN_BATCH
    std::vector<ncnn::Mat> batch;
    for (int i = 0; i < whole.n; i++) batch.push_back(whole.batch(i));
#else
    const std::vector<ncnn::Mat> batch = {whole};
#endif
    std::string shape = std::to_string(batch.size()), values;
    if (whole.dims > 2) shape += " " + std::to_string(whole.c);
    if (whole.dims > 3) shape += " " + std::to_string(whole.d);
    if (whole.dims > 1) shape += " " + std::to_string(whole.h);
    for (const ncnn::Mat& mat : batch) {
        for (int c = 0; c < mat.c; c++) {
            values.append(static_cast<const char*>(mat.channel(c).data),
                          mat.elemsize * mat.w * mat.h * mat.d);
        }
    }
    items.push_back(shape + " " + std::to_string(whole.w));
    items.push_back(values);
}

class Server {
  public:
    Reply answer(const std::string& request, Items& items) {
        if (request == "echo") return {"ok", items};
        if (items.empty()) return refused("the request is not understood");
        if (request == "start") return start(items[0] == "1");
        if (request == "knows")
            return {"ok", {ncnn::layer_to_index(items[0].c_str()) < 0 ? "0" : "1"}};
        if (request == "append" && items.size() == 2) {
            files_[items[0]] += items[1];
            return {"ok", {}};
        }
        if (request == "load" && items.size() == 2) return load(nets_[items[0]], items[1] == "1");
        if (request == "unload" && nets_.erase(items[0])) return {"ok", {}};
        if (request == "run" && items.size() > 2 && nets_.count(items[0]))
            return run(nets_[items[0]], items);
        return refused("the request is not understood");
    }

  private:
    static Reply start(bool on_gpu) {
        utsname system{};
        uname(&system);
        if (on_gpu) return refused("this program runs only on the CPU");
        return {"ok", {NCNN_VERSION_STRING, system.machine, ""}};
    }

    Reply load(ncnn::Net& net, bool fp16) {
        std::string param = std::move(files_["param"]), bin = std::move(files_["bin"]);
        files_.clear();
        net.opt.num_threads = 1;
        if (!fp16)
            net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic =
                false;
        if (net.load_param_mem(param.c_str())) return refused("its .param does not load");
        bin.push_back(0); // A file in memory cannot be empty.
        // As a file, since ncnn would read past the end of plain memory.
        FILE* file = fmemopen(bin.data(), bin.size(), "rb");
        const bool is_loaded = file && net.load_model(file) == 0;
        if (file) std::fclose(file);
        return is_loaded ? Reply{"ok", {}} : refused("its .bin does not load");
    }

    // The items are the key, the outputs' names, and then each input's name, shape and values.
    static Reply run(const ncnn::Net& net, const Items& items) {
        std::vector<ncnn::Mat> inputs((items.size() - 2) / 3), outputs;
        for (size_t i = 0; i < inputs.size(); i++) {
            if (!to_mat(items[3 * i + 3], items[3 * i + 4], inputs[i])) {
                return refused("the input " + items[3 * i + 2] + " is not one sample of its shape");
            }
        }
        const auto start = std::chrono::steady_clock::now();
        ncnn::Extractor extractor = net.create_extractor();
        for (size_t i = 0; i < inputs.size(); i++) {
            if (extractor.input(items[3 * i + 2].c_str(), inputs[i]))
                return refused("there is no input " + items[3 * i + 2]);
            inputs[i].release();
        }
        std::istringstream names(items[1]);
        for (std::string name; names >> name;) {
            if (extractor.extract(name.c_str(), outputs.emplace_back()) || outputs.back().empty()) {
                return refused("computing the blob '" + name + "' failed");
            }
        }
        const std::chrono::duration<double, std::nano> taken =
            std::chrono::steady_clock::now() - start;
        Reply reply{"ok", {std::to_string(static_cast<long long>(taken.count()))}};
        for (const ncnn::Mat& mat : outputs) add_output(mat, reply.items);
        return reply;
    }

    std::map<std::string, std::string> files_;
    std::map<std::string, ncnn::Net> nets_;
};

} // namespace

int serve() {
    std::string line, request;
    std::getline(std::cin, line); // The program for a Python, which this one takes the place of.
    std::cout.write(kGreeting, sizeof kGreeting - 1).flush();
    for (Server server; std::getline(std::cin, line);) {
        std::istringstream words(line);
        unsigned patience = 0;
        Items items;
        bool is_whole = static_cast<bool>(words >> request >> patience);
        for (size_t size; is_whole && words >> size;) {
            is_whole =
                size <= kMostBytes && std::cin.read(items.emplace_back(size, '\0').data(), size);
        }
        if (!is_whole || !words.eof()) {
            std::fputs("Error: The connection was cut, or changes the bytes that it carries.\n",
                       stderr);
            return 1;
        }
        alarm(patience + kGraceSeconds); // So that a hung ncnn does not outlive the connection.
        const Reply reply = server.answer(request, items);
        alarm(0);
        std::cout << reply.status;
        for (const std::string& item : reply.items) std::cout << ' ' << item.size();
        std::cout << '\n';
        for (const std::string& item : reply.items) std::cout << item;
        std::cout.flush();
    }
    return 0;
}

} // namespace quantmodel

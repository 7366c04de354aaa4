#include "model.h"

#include <cstring>
#include <fstream>
#include <iterator>
#include <utility>

#include <datareader.h>

#include "settings.h"
#include "steps.h"

namespace quantmodel {
namespace {

constexpr size_t kMostValues = size_t{1} << 28;
constexpr size_t kMostAxes = 4;

// Adler-32, continued from `sum`.
uint32_t checksum(const char* data, size_t size, uint32_t sum = 1) {
    uint64_t low = sum & 0xffff, high = sum >> 16;
    for (size_t i = 0; i < size; i++) {
        low += static_cast<uint8_t>(data[i]);
        high += low;
        if (i % 65536 == 65535 || i + 1 == size) {
            low %= 65521;
            high %= 65521;
        }
    }
    return static_cast<uint32_t>(high << 16 | low);
}

// ncnn's own reader of memory leaves the weights in place, and then reads past their end.
class CopyingReader : public ncnn::DataReader {
  public:
    CopyingReader(const uint8_t* data, size_t size) : next_(data), end_(data + size) {}

    size_t read(void* into, size_t size) const override {
        size = std::min(size, static_cast<size_t>(end_ - next_));
        std::copy_n(next_, size, static_cast<uint8_t*>(into));
        next_ += size;
        return size;
    }

  private:
    mutable const uint8_t* next_;
    const uint8_t* end_;
};

// Git may have changed the line ends.
std::string with_plain_lines(std::string text) {
    text.erase(std::remove(text.begin(), text.end(), '\r'), text.end());
    return text;
}

std::string describe(const std::vector<int>& shape) {
    std::string text;
    for (int size : shape) {
        text += (text.empty() ? "" : ", ") + (size < 0 ? "?" : std::to_string(size));
    }
    return "[" + text + "]";
}

double count(const std::vector<int>& shape) {
    double product = 1;
    for (int size : shape) product *= std::abs(size);
    return product;
}

bool fits(const Port& port, const Tensor& tensor) {
    const auto is_right = [](int wanted, int size) {
        return wanted < 0 ? size > 0 : size == wanted;
    };
    return std::equal(port.shape.begin(), port.shape.end(), tensor.shape.begin(),
                      tensor.shape.end(), is_right);
}

// A Mat lacks the batch axis, and has its first axes merged if there are more than four.
ncnn::Mat new_mat(const Port& port, std::vector<int> n) {
    if (port.dropped_axis >= 0) n.erase(n.begin() + port.dropped_axis);
    for (; n.size() > kMostAxes; n.erase(n.begin())) n[1] *= n[0];
    if (n.size() < 2) return ncnn::Mat(n.empty() ? 1 : n[0]);
    if (n.size() == 2) return ncnn::Mat(n[1], n[0]);
    return n.size() == 3 ? ncnn::Mat(n[2], n[1], n[0]) : ncnn::Mat(n[3], n[2], n[1], n[0]);
}

size_t channel_size(const ncnn::Mat& mat) { return static_cast<size_t>(mat.w) * mat.h * mat.d; }

ncnn::Mat to_mat(const Port& port, const Tensor& tensor) {
    ncnn::Mat mat = new_mat(port, tensor.shape);
    const size_t size = channel_size(mat);
    for (int c = 0; c < mat.c && !mat.empty(); c++) {
        const float* from = tensor.values.data() + c * size;
        if (port.is_int32) {
            const auto index = [&](float x) { return int(x) + (x < 0 ? port.table_rows : 0); };
            std::transform(from, from + size, static_cast<int*>(mat.channel(c)), index);
        } else {
            std::memcpy(mat.channel(c), from, size * sizeof(float));
        }
    }
    return mat;
}

// The port's shape, with each free size taken from the Mat.
std::vector<int> shape_of(const Port& port, const ncnn::Mat& mat) {
    std::vector<int> shape = port.shape,
                     sizes = {mat.w, mat.h, mat.dims == 4 ? mat.d : mat.c, mat.c};
    sizes.resize(mat.dims);
    sizes.resize(shape.size() + kMostAxes, 1);
    // A cache that ncnn keeps has a width of its own, so its size tells nothing.
    const bool has_one = std::count(shape.begin(), shape.end(), -1) == 1 && port.if_empty.empty();
    const double rest = static_cast<double>(channel_size(mat)) * mat.c / count(shape);
    for (int axis = static_cast<int>(shape.size()) - 1, own = 0; axis >= 0; axis--) {
        if (shape[axis] < 0) shape[axis] = has_one ? static_cast<int>(rest) : sizes[own];
        own += axis != port.dropped_axis;
    }
    return shape;
}

Tensor to_tensor(const Port& port, const ncnn::Mat& mat) {
    Tensor tensor{port.name, shape_of(port, mat), {}};
    tensor.values.reserve(channel_size(mat) * mat.c);
    for (int c = 0; c < mat.c; c++) {
        const float* from = mat.channel(c);
        tensor.values.insert(tensor.values.end(), from, from + channel_size(mat));
    }
    return tensor;
}

} // namespace

Spec settings() { return generated_settings(); }

Model::Model(Spec spec) : spec_(std::move(spec)) { reset(); }

bool Model::fail(const std::string& message) {
    error_ = message;
    return false;
}

// ncnn reads another model's weights without a word, and may crash on a damaged file.
bool Model::is_ours(const std::string& param, uint32_t bin_checksum) {
    net_.clear();
    is_loaded_ = false;
    reset();
    const bool is_param = checksum(param.data(), param.size()) == spec_.param_checksum;
    if (!is_param || bin_checksum != spec_.bin_checksum) {
        return fail(std::string(is_param ? "model.bin" : "model.param") +
                    " is damaged, or is not the one that this code was written for. Copy all files "
                    "of one bundle, and build again.");
    }
    return net_.load_param_mem(param.c_str()) == 0 ||
           fail("This ncnn cannot load the model. It needs release " +
                std::to_string(spec_.needs_ncnn) + " or later, with int8 and all layers.");
}

bool Model::load(const std::string& folder) {
    const std::string param_path = folder + "/model.param", bin_path = folder + "/model.bin";
    std::ifstream param(param_path, std::ios::binary), bin(bin_path, std::ios::binary);
    if (!param || !bin) return fail("Cannot open " + (param ? bin_path : param_path) + ".");
    std::vector<char> buffer(1 << 16);
    const auto read = [&](std::ifstream& file) {
        return static_cast<size_t>(file.read(buffer.data(), buffer.size()).gcount());
    };
    std::string text;
    uint32_t sum = 1;
    while (size_t size = read(param)) text.append(buffer.data(), size);
    while (size_t size = read(bin)) sum = checksum(buffer.data(), size, sum);
    if (!is_ours(with_plain_lines(text), sum)) return false;
    is_loaded_ = net_.load_model(bin_path.c_str()) == 0;
    return is_loaded_ || fail("ncnn cannot load " + bin_path + ".");
}

bool Model::load(const std::string& param, const uint8_t* bin, size_t size) {
    if (!is_ours(with_plain_lines(param), checksum(reinterpret_cast<const char*>(bin), size))) {
        return false;
    }
    is_loaded_ = net_.load_model(CopyingReader(bin, size)) == 0;
    return is_loaded_ || fail("ncnn cannot load model.bin.");
}

void Model::reset() {
    states_.assign(spec_.inputs.size(), ncnn::Mat());
    state_shapes_.assign(spec_.inputs.size(), Tensor());
    for (size_t i = 0; i < spec_.inputs.size(); i++) {
        const Port& port = spec_.inputs[i];
        if (port.state.empty()) continue;
        state_shapes_[i] = {port.name, port.shape, {}};
        std::replace(state_shapes_[i].shape.begin(), state_shapes_[i].shape.end(), -1, 0);
        if (port.if_empty != "computed") states_[i] = new_mat(port, state_shapes_[i].shape);
        states_[i].fill(0.f);
    }
}

bool Model::prepare(const Picture& picture, Tensor& input) {
    if (spec_.photos.fit.empty()) {
        return fail("The model was calibrated on arrays, so it takes tensors and no pictures.");
    }
    const std::string fault = prepare_picture(spec_.photos, picture, input);
    if (!fault.empty()) return fail(fault);
    input.name = spec_.inputs[0].name;
    if (spec_.inputs[0].shape.size() == 4) input.shape.insert(input.shape.begin(), 1);
    return true;
}

bool Model::run(const Picture& picture, Result& result) {
    std::vector<Tensor> inputs(1);
    return prepare(picture, inputs[0]) && infer(inputs, &picture, result);
}

bool Model::run(const std::vector<Tensor>& inputs, Result& result) {
    return infer(inputs, nullptr, result);
}

// Put the inputs in the model's order, and refuse those on which it would be wrong.
bool Model::gather(const std::vector<Tensor>& given, std::vector<const Tensor*>& inputs) {
    for (const Tensor& tensor : state_shapes_) inputs.push_back(&tensor);
    for (const Tensor& tensor : given) {
        const auto port =
            std::find_if(spec_.inputs.begin(), spec_.inputs.end(), [&](const Port& x) {
                return x.name == tensor.name && !x.blob.empty() &&
                       (x.state.empty() || x.if_empty.empty());
            });
        if (port == spec_.inputs.end()) return fail("The model takes no '" + tensor.name + "'.");
        const std::string start = "'" + tensor.name + "' is " + describe(tensor.shape);
        if (!fits(*port, tensor) && !(port->if_empty == "fed" && tensor.values.empty() &&
                                      tensor.shape.size() == port->shape.size())) {
            return fail(start + ", and the model takes " + describe(port->shape) + ".");
        }
        if (count(tensor.shape) != tensor.values.size() || tensor.values.size() > kMostValues) {
            return fail(start + ", and has " + std::to_string(tensor.values.size()) + " values.");
        }
        inputs[port - spec_.inputs.begin()] = &tensor;
    }
    for (size_t i = 0; i < inputs.size(); i++) {
        if (inputs[i]->name.empty() && !spec_.inputs[i].blob.empty()) {
            return fail("The input '" + spec_.inputs[i].name + "' is missing.");
        }
    }
    const char* unmet = first_unmet(inputs);
    return !unmet || fail(std::string("The model is right only where ") + unmet + ", and '" +
                          inputs[0]->name + "' is " + describe(inputs[0]->shape) + ".");
}

bool Model::infer(const std::vector<Tensor>& given, const Picture* picture, Result& result) {
    std::vector<const Tensor*> inputs;
    if (!is_loaded_) return fail("The model is not loaded.");
    if (!gather(given, inputs)) return false;

    ncnn::Extractor extractor = net_.create_extractor();
    grow_caches_in_place(extractor, cache_memory_);
    for (size_t i = 0; i < inputs.size(); i++) {
        const Port& port = spec_.inputs[i];
        const ncnn::Mat mat =
            inputs[i] == &state_shapes_[i] ? states_[i] : to_mat(port, *inputs[i]);
        if (mat.dims) extractor.input(port.blob.c_str(), mat);
    }
    const auto extract = [&](const std::string& blob, ncnn::Mat& mat, int type) {
        if (extractor.extract(blob.c_str(), mat, type) == 0) return true;
        reset();
        return fail("ncnn failed to compute '" + blob + "'. It may be out of memory.");
    };
    result = Result();
    for (const Port& port : spec_.outputs) {
        ncnn::Mat mat;
        if (!extract(port.blob, mat, 0)) return false;
        result.tensors.push_back(to_tensor(port, mat));
        if (count(result.tensors.back().shape) != result.tensors.back().values.size()) {
            return fail("ncnn gave '" + port.name + "' another size than it should have.");
        }
    }
    for (size_t i = 0; i < inputs.size(); i++) {
        const Port& port = spec_.inputs[i];
        if (port.state.empty() || port.blob.empty()) continue;
        if (port.if_empty == "computed" && states_[i].dims) continue;
        ncnn::Mat mat;
        if (!extract(port.state, mat, port.if_empty == "fed")) return false;
        state_shapes_[i].shape = shape_of(port, mat);
        states_[i] = port.if_empty.empty() ? to_mat(port, to_tensor(port, mat)) : mat;
    }

    Placement placement;
    const std::vector<int>& shape = inputs[0]->shape;
    if (picture) {
        placement = place(spec_.photos, picture->width, picture->height);
    } else if (shape.size() >= 3) {
        const auto first = shape.end() - 3;
        const bool is_planar = first[0] == 1 || first[0] == 3 || (first[2] != 1 && first[2] != 3);
        placement.height = first[is_planar];
        placement.width = first[is_planar + 1];
    }
    decode(spec_.task, inputs, placement, result);
    return true;
}

} // namespace quantmodel

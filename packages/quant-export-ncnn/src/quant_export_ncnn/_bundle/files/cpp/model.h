// The model, from a picture or from tensors to its task's result. It needs only stock ncnn.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <net.h>

#include "spec.h"

namespace quantmodel {

enum class Format { RGB, RGBA, NV21 };

// Upright pixels of 8 bits. In NV21, the rows of V and U follow those of Y, with the same stride.
struct Picture {
    const uint8_t* pixels = nullptr;
    size_t size = 0; // In bytes.
    int width = 0, height = 0;
    Format format = Format::RGB;
    int stride = 0; // The bytes from one row to the next, or 0 if there is no gap.
};

// A grid, row by row, that covers a rectangle of the picture.
struct Mask {
    int width = 0, height = 0;
    float left = 0, top = 0, right = 0, bottom = 0;
    std::vector<int> values; // A class, an opacity from 0 to 255, or 1 within an object.
};

struct Class {
    int index = 0;
    std::string name;
    float score = 0; // From 0 to 1.
};

struct Point {
    float x = 0, y = 0, score = 1;
};

// An object, in the picture's pixels. It may reach past the picture's edges.
struct Box : Class {
    float left = 0, top = 0, right = 0, bottom = 0;
    float angle = 0; // By which it is turned about its centre, in radians.
    std::vector<Point> points;
    Mask mask;
};

// Only the fields of the model's task are filled, and `tensors` always is.
struct Result {
    std::vector<Class> classes; // The five likeliest, the best first.
    std::vector<Box> boxes;     // After suppression, the best first.
    Mask mask;
    std::vector<float> embedding; // Of length 1.
    std::vector<Tensor> tensors;  // The outputs, but for states.
};

// One thread may use a Model at a time. After any call that returns false, `error` says why.
class Model {
  public:
    explicit Model(Spec spec = settings());

    // ncnn's options, such as num_threads. Set them before `load`.
    ncnn::Option& options() { return net_.opt; }
    // Load model.param and model.bin from a folder.
    bool load(const std::string& folder);
    // Load their contents, which may be freed afterwards.
    bool load(const std::string& param, const uint8_t* bin, size_t size);

    bool run(const Picture& picture, Result& result);
    // The inputs go by name. A state that is left out is the last run's.
    bool run(const std::vector<Tensor>& inputs, Result& result);
    // Forget the states, to start another stream.
    void reset();
    // The input that `run` makes of a picture.
    bool prepare(const Picture& picture, Tensor& input);

    const std::string& error() const { return error_; }

  private:
    bool fail(const std::string& message);
    bool is_ours(const std::string& param, uint32_t bin_checksum);
    bool gather(const std::vector<Tensor>& given, std::vector<const Tensor*>& inputs);
    bool infer(const std::vector<Tensor>& given, const Picture* picture, Result& result);

    Spec spec_;
    ncnn::PoolAllocator cache_memory_; // Before the Mats that lie in it.
    ncnn::Net net_;
    std::vector<ncnn::Mat> states_;    // By input.
    std::vector<Tensor> state_shapes_; // Without their values.
    bool is_loaded_ = false;
    std::string error_;
};

} // namespace quantmodel

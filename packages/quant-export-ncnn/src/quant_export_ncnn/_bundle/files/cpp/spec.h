// What the code knows of one model. settings.h fills it in, and bundle.json has the same fields.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace quantmodel {

// An input or an output as the original model has it, with the last axis innermost.
struct Tensor {
    std::string name;
    std::vector<int> shape;
    std::vector<float> values; // Whole numbers too, such as tokens.
};

struct Port {
    std::string name, blob;
    std::vector<int> shape; // With -1 for any size.
    int dropped_axis = -1;  // The one that ncnn's blob lacks.
    bool is_int32 = false;
    int table_rows = 0;   // What is added to a negative index.
    std::string state;    // The blob of the last run that an input takes.
    std::string if_empty; // For a cache: "fed" if it grows, and "computed" if it is made once.
};

// How a picture becomes the input. Without a `fit`, the model takes only tensors.
struct Photos {
    std::string channels, layout, fit, resample;
    int resize = 0, width = 0, height = 0;
    std::vector<float> mean, std;
};

// The outputs of a detector at one stride, by position.
struct Head {
    int stride = 0, anchors = 1, boxes = 0;
    std::vector<int> scores;
};

// How a detector's outputs hold its boxes. Outputs are given by position.
struct Detector {
    std::string form, activation;
    std::vector<Head> heads;
    int boxes = 0, scores = 0, prototypes = -1;
    int start = 0, classes = 0, background = -1;
    bool candidates_last = false, normalized = false, is_oriented = false;
    std::vector<int> keypoints, strides;
};

struct Task {
    std::string kind;
    int output = 0;
    std::vector<std::string> names;
    int padding_mask = -1; // The input that is 0 for the tokens that an embedding leaves out.
    float threshold = 0;   // Of a mask with one channel.
    bool channels_last = false;
    float min_score = 0, nms_iou = 1;
    Detector decoder;
};

// Some values of a blob, and by how much a right build may miss them, as a root mean square.
struct Expected {
    std::string blob;
    std::vector<float> values;
    float tolerance = 0;
};

struct TestInput {
    std::string name;
    std::vector<int> shape;
    float low = 0, high = 0;
};

// What `check` runs: a picture of this size, or else these inputs.
struct Test {
    int width = 0, height = 0;
    std::vector<TestInput> inputs;
    std::vector<float> prepared; // Some values of the picture's tensor.
    std::vector<Expected> expected;
};

struct Spec {
    uint32_t param_checksum = 0, bin_checksum = 0;
    int needs_ncnn = 0;
    std::vector<Port> inputs, outputs;
    Photos photos;
    Task task;
    Test test;
};

// Those of the model in this folder.
Spec settings();

} // namespace quantmodel

// The steps before and after the network, which `Model` joins.
#pragma once

#include "model.h"

namespace quantmodel {

// Where a picture lies in the model's input. Without a picture, it is the input itself.
struct Placement {
    int width = 0, height = 0;               // Of the input.
    int scaled_width = 0, scaled_height = 0; // Of the picture, once it is resized.
    int left = 0, top = 0;                   // Of its corner, which is negative for a crop.
    double scale_x = 1, scale_y = 1;

    float x_in_picture(double x) const { return static_cast<float>((x - left) / scale_x); }
    float y_in_picture(double y) const { return static_cast<float>((y - top) / scale_y); }
    // An empty grid over the whole input.
    Mask mask(int columns, int rows) const {
        return {columns,
                rows,
                x_in_picture(0),
                y_in_picture(0),
                x_in_picture(width),
                y_in_picture(height),
                std::vector<int>(static_cast<size_t>(columns) * rows)};
    }
};

Placement place(const Photos& photos, int width, int height);
// Returns what is wrong with the picture, or nothing.
std::string prepare_picture(const Photos& photos, const Picture& picture, Tensor& input);

std::string class_name(const Task& task, int index);
std::vector<Box> find_boxes(const Task& task, const std::vector<Tensor>& outputs,
                            const Placement& placement);
// Fills the task's fields from `result.tensors`.
void decode(const Task& task, const std::vector<const Tensor*>& inputs, const Placement& placement,
            Result& result);

} // namespace quantmodel

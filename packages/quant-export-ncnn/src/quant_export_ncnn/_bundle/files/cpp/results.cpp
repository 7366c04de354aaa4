// From the model's outputs to its task's result.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "steps.h"

namespace quantmodel {
namespace {

constexpr size_t kClasses = 5;

std::vector<Class> likeliest(const Task& task, const std::vector<float>& scores) {
    std::vector<int> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    const auto end = order.begin() + std::min(kClasses, order.size());
    std::partial_sort(order.begin(), end, order.end(), [&](int a, int b) {
        return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
    });
    const float best = scores[order[0]];
    const bool are_logits = best > 1.001f || *std::min_element(scores.begin(), scores.end()) < 0;
    double sum = 0;
    for (float score : scores) sum += std::exp(score - best);
    std::vector<Class> found;
    for (auto i = order.begin(); i != end; ++i) {
        const double score = are_logits ? std::exp(scores[*i] - best) / sum : scores[*i];
        found.push_back({*i, class_name(task, *i), static_cast<float>(score)});
    }
    return found;
}

std::vector<int> squeezed(std::vector<int> shape) {
    shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
    return shape;
}

Mask classes_of_pixels(const Task& task, const Tensor& map, const Placement& placement) {
    const auto sides = map.shape.end() - 2 - task.channels_last;
    Mask mask = placement.mask(sides[1], sides[0]);
    const size_t pixels = mask.values.size(), classes = map.values.size() / pixels;
    const size_t step = task.channels_last ? 1 : pixels;
    for (size_t i = 0; i < pixels; i++) {
        const float* scores = map.values.data() + (task.channels_last ? i * classes : i);
        size_t best = 0;
        for (size_t c = 1; c < classes; c++)
            best = scores[c * step] > scores[best * step] ? c : best;
        mask.values[i] = classes == 1 ? scores[0] > task.threshold : static_cast<int>(best);
    }
    return mask;
}

Mask opacities(const Tensor& map, const Placement& placement) {
    std::vector<int> sides = squeezed(map.shape);
    sides.resize(2, 1);
    Mask mask = placement.mask(sides[1], sides[0]);
    for (size_t i = 0; i < mask.values.size(); i++) {
        mask.values[i] = static_cast<int>(std::lrint(std::clamp(map.values[i], 0.f, 1.f) * 255));
    }
    return mask;
}

// The mean over the tokens that are no padding, scaled to length 1.
std::vector<float> pooled(const Tensor& features, const Tensor* mask) {
    const std::vector<int> sizes = squeezed(features.shape);
    std::vector<float> sum(sizes.empty() ? 1 : sizes.back());
    const size_t tokens = features.values.size() / sum.size();
    const bool has_mask =
        mask && mask->values.size() == tokens &&
        std::any_of(mask->values.begin(), mask->values.end(), [](float x) { return x != 0; });
    for (size_t i = 0; i < features.values.size(); i++) {
        if (!has_mask || mask->values[i / sum.size()] != 0)
            sum[i % sum.size()] += features.values[i];
    }
    const double length = std::sqrt(std::inner_product(sum.begin(), sum.end(), sum.begin(), 0.0));
    for (float& x : sum) x = static_cast<float>(x / std::max(length, 1e-30));
    return sum;
}

} // namespace

std::string class_name(const Task& task, int index) {
    const bool is_named = index >= 0 && static_cast<size_t>(index) < task.names.size();
    return is_named ? task.names[index] : "class " + std::to_string(index);
}

void decode(const Task& task, const std::vector<const Tensor*>& inputs, const Placement& placement,
            Result& result) {
    const Tensor& output = result.tensors[task.output];
    if (task.kind == "classes") {
        result.classes = likeliest(task, output.values);
    } else if (task.kind == "boxes") {
        result.boxes = find_boxes(task, result.tensors, placement);
    } else if (task.kind == "mask") {
        result.mask = classes_of_pixels(task, output, placement);
    } else if (task.kind == "matte") {
        result.mask = opacities(output, placement);
    } else if (task.kind == "embedding") {
        result.embedding =
            pooled(output, task.padding_mask < 0 ? nullptr : inputs[task.padding_mask]);
    }
}

} // namespace quantmodel

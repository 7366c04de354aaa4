// From a detector's outputs to its boxes, with their masks or points.
#include <algorithm>
#include <array>
#include <cmath>

#include "steps.h"

namespace quantmodel {
namespace {

constexpr size_t kMostCandidates = 10000, kMostBoxes = 300;
using Corners = std::array<float, 4>; // Left, top, right and bottom, in pixels of the input.

// An output, with a row for each candidate.
struct Rows {
    const float* values;
    int count, width;
    bool is_transposed;

    float at(int row, int column) const {
        return values[is_transposed ? static_cast<size_t>(column) * count + row
                                    : static_cast<size_t>(row) * width + column];
    }
    Corners first_four(int row) const { return {at(row, 0), at(row, 1), at(row, 2), at(row, 3)}; }
};

struct Cell {
    float x, y, stride;
};

struct Candidate {
    Corners box;
    float score;
    int index, row;
    float angle;
};

Rows matrix(const Tensor& output, bool candidates_last) {
    const int last = output.shape.back(), other = static_cast<int>(output.values.size() / last);
    if (candidates_last || other == 1) return {output.values.data(), last, other, true};
    return {output.values.data(), other, last, false};
}

Rows by_cell(const Tensor& output, int count) {
    const bool is_map = output.shape.size() == 4 && output.shape[2] * output.shape[3] == count;
    return {output.values.data(), count, static_cast<int>(output.values.size() / count), is_map};
}

std::vector<Cell> cells(const Placement& input, const std::vector<int>& strides, int anchors) {
    std::vector<Cell> found;
    for (int stride : strides) {
        for (int y = 0; y * stride < input.height; y++) {
            for (int x = 0; x * stride < input.width; x++) {
                found.insert(found.end(), anchors, {float(x), float(y), float(stride)});
            }
        }
    }
    return found;
}

Corners from_centre(const Corners& b) {
    return {b[0] - b[2] / 2, b[1] - b[3] / 2, b[0] + b[2] / 2, b[1] + b[3] / 2};
}

// From a centre in cells and the logarithms of the sides, to a centre and sides in pixels.
Corners from_offsets(const Corners& b, const Cell& cell) {
    const auto side = [&](float x) { return std::exp(std::min(x, 20.f)) * cell.stride; };
    return {(b[0] + cell.x) * cell.stride, (b[1] + cell.y) * cell.stride, side(b[2]), side(b[3])};
}

Corners from_distances(const Corners& d, const Cell& cell, float shift) {
    const float x = cell.x + shift, y = cell.y + shift, stride = cell.stride;
    return {(x - d[0]) * stride, (y - d[1]) * stride, (x + d[2]) * stride, (y + d[3]) * stride};
}

// The mean of each side's distribution over its bins.
Corners from_bins(const Rows& logits, int row) {
    Corners distances{};
    for (int side = 0, bins = logits.width / 4; side < 4; side++) {
        float most = -HUGE_VALF, sum = 0;
        for (int i = 0; i < bins; i++) most = std::max(most, logits.at(row, side * bins + i));
        for (int i = 0; i < bins; i++) {
            const float weight = std::exp(logits.at(row, side * bins + i) - most);
            sum += weight;
            distances[side] += weight * i;
        }
        distances[side] /= sum;
    }
    return distances;
}

Corners in_pixels(const Corners& b, const Placement& input) {
    return {b[0] * input.width, b[1] * input.height, b[2] * input.width, b[3] * input.height};
}

// Each row's best column among `count` from `start` on, but for the one that is `skipped`.
std::vector<int> best_columns(const Rows& rows, int start, int count, int skipped) {
    std::vector<int> best(rows.count, skipped == 0);
    std::vector<float> most(rows.count, -HUGE_VALF);
    for (int column = 0; column < count; column++) {
        for (int row = 0; row < rows.count && column != skipped; row++) {
            if (const float x = rows.at(row, start + column); x > most[row]) {
                most[row] = x;
                best[row] = column;
            }
        }
    }
    return best;
}

std::vector<Candidate> of_matrices(const Task& task, const std::vector<Tensor>& outputs,
                                   const Placement& input) {
    const Detector& layout = task.decoder;
    const Rows boxes = matrix(outputs[layout.boxes], layout.candidates_last);
    const Rows rows = matrix(outputs[layout.scores], layout.candidates_last);
    const std::vector<Cell> grid = cells(input, layout.strides, 1);
    const std::vector<int> best =
        best_columns(rows, layout.start, layout.classes, layout.background);
    std::vector<Candidate> found;
    for (int row = 0; row < rows.count; row++) {
        float score = rows.at(row, layout.start + best[row]);
        if (layout.activation == "softmax") {
            float sum = 0;
            for (int i = 0; i < layout.classes; i++)
                sum += std::exp(rows.at(row, layout.start + i) - score);
            score = 1 / sum;
        } else if (layout.activation == "sigmoid") {
            score = 1 / (1 + std::exp(-score));
        }
        score *= layout.start == 5 ? rows.at(row, 4) : 1; // The objectness.
        if (!(score > task.min_score)) continue;
        Corners box = boxes.first_four(row);
        if (static_cast<size_t>(row) < grid.size()) box = from_offsets(box, grid[row]);
        if (layout.normalized) box = in_pixels(box, input);
        const int index = best[row] - (layout.background >= 0 && best[row] > layout.background);
        const float angle = layout.is_oriented ? rows.at(row, layout.start + layout.classes) : 0;
        found.push_back(
            {layout.form == "centres" ? from_centre(box) : box, score, index, row, angle});
    }
    return found;
}

std::vector<Candidate> of_heads(const Task& task, const std::vector<Tensor>& outputs,
                                const Placement& input) {
    std::vector<Candidate> found;
    for (const Head& head : task.decoder.heads) {
        const std::vector<Cell> grid = cells(input, {head.stride}, head.anchors);
        const int count = static_cast<int>(grid.size());
        std::vector<float> scores(count, 1);
        std::vector<int> indices(count, 0);
        for (int output : head.scores) { // Those of the classes, and perhaps an objectness.
            const Rows rows = by_cell(outputs[output], count);
            const std::vector<int> best = best_columns(rows, 0, rows.width, -1);
            for (int row = 0; row < count; row++) {
                scores[row] *= std::clamp(rows.at(row, best[row]), 0.f, 1.f);
                indices[row] += best[row];
            }
        }
        const Rows values = by_cell(outputs[head.boxes], count);
        const std::string& form = task.decoder.form;
        for (int row = 0; row < count; row++) {
            const float score = head.scores.size() == 1 ? scores[row] : std::sqrt(scores[row]);
            if (!(score > task.min_score)) continue;
            const Corners box =
                form == "bins"      ? from_distances(from_bins(values, row), grid[row], 0.5f)
                : form == "offsets" ? from_centre(from_offsets(values.first_four(row), grid[row]))
                                    : from_distances(values.first_four(row), grid[row], 0);
            found.push_back({box, score, indices[row], row, 0});
        }
    }
    return found;
}

// ncnn's detection layers give the class from 1 on, the score, and corners in shares of the input.
std::vector<Candidate> of_layers(const Task& task, const std::vector<Tensor>& outputs,
                                 const Placement& input) {
    std::vector<Candidate> found;
    for (const Tensor& output : outputs) {
        for (size_t i = 0; i < output.values.size(); i += 6) {
            const float* x = &output.values[i];
            const Corners box = in_pixels({x[2], x[3], x[4], x[5]}, input);
            if (x[1] > task.min_score)
                found.push_back({box, x[1], std::max(int(x[0]) - 1, 0), 0, 0});
        }
    }
    return found;
}

float area(const Corners& b) { return std::max(b[2] - b[0], 0.f) * std::max(b[3] - b[1], 0.f); }

float iou(const Corners& a, const Corners& b) {
    const float shared = area(
        {std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3])});
    return shared / std::max(area(a) + area(b) - shared, 1e-12f);
}

// One less Hellinger's distance between Gaussians with the moments of two turned boxes.
double oriented_overlap(const Candidate& a, const Candidate& b) {
    const auto covariance = [](const Candidate& x) {
        const double along = std::pow(x.box[2] - x.box[0], 2) / 12,
                     across = std::pow(x.box[3] - x.box[1], 2) / 12;
        const double c = std::cos(x.angle), s = std::sin(x.angle);
        return std::array<double, 3>{along * c * c + across * s * s + 1e-6,
                                     along * s * s + across * c * c + 1e-6,
                                     (along - across) * c * s};
    };
    const auto determinant = [](const std::array<double, 3>& m) {
        return m[0] * m[1] - m[2] * m[2];
    };
    const std::array<double, 3> p = covariance(a), q = covariance(b);
    const std::array<double, 3> m = {(p[0] + q[0]) / 2, (p[1] + q[1]) / 2, (p[2] + q[2]) / 2};
    const double x = (a.box[0] + a.box[2] - b.box[0] - b.box[2]) / 2,
                 y = (a.box[1] + a.box[3] - b.box[1] - b.box[3]) / 2;
    const double far = (m[1] * x * x - 2 * m[2] * x * y + m[0] * y * y) / determinant(m) / 8;
    const double alike = std::sqrt(determinant(p) * determinant(q)) / determinant(m);
    return 1 - std::sqrt(std::max(1 - std::exp(-far) * std::sqrt(alike), 0.0));
}

// Non-maximum suppression within each class.
std::vector<Candidate> suppressed(const Task& task, std::vector<Candidate> all) {
    const auto is_flat = [](const Candidate& x) { return !(area(x.box) > 0); };
    all.erase(std::remove_if(all.begin(), all.end(), is_flat), all.end());
    std::stable_sort(all.begin(), all.end(),
                     [](const Candidate& a, const Candidate& b) { return a.score > b.score; });
    std::vector<Candidate> kept;
    for (size_t i = 0; i < std::min(all.size(), kMostCandidates) && kept.size() < kMostBoxes; i++) {
        const auto beats = [&](const Candidate& x) {
            return x.index == all[i].index &&
                   (task.decoder.is_oriented ? oriented_overlap(x, all[i])
                                             : iou(x.box, all[i].box)) > task.nms_iou;
        };
        if (std::none_of(kept.begin(), kept.end(), beats)) kept.push_back(all[i]);
    }
    return kept;
}

Mask mask_of(const Corners& box, const std::vector<float>& factors, const Tensor& prototypes,
             const Placement& input) {
    Mask mask = input.mask(prototypes.shape[3], prototypes.shape[2]);
    const double across = static_cast<double>(mask.width) / input.width,
                 down = static_cast<double>(mask.height) / input.height;
    for (int y = 0; y < mask.height; y++) {
        for (int x = 0; x < mask.width && y + 0.5 >= box[1] * down && y + 0.5 < box[3] * down;
             x++) {
            if (x + 0.5 < box[0] * across || x + 0.5 >= box[2] * across) continue;
            const size_t place = static_cast<size_t>(y) * mask.width + x;
            float logit = 0;
            for (size_t i = 0; i < factors.size(); i++)
                logit += factors[i] * prototypes.values[i * mask.values.size() + place];
            mask.values[place] = logit > 0;
        }
    }
    return mask;
}

// The mask or the points, which follow the scores in the candidate's row.
void add_shape(const Detector& layout, const std::vector<Tensor>& outputs,
               const Candidate& candidate, const Placement& input, Box& box) {
    const Rows rows = matrix(outputs[layout.scores], layout.candidates_last);
    std::vector<float> extras;
    for (int i = layout.start + layout.classes; i < rows.width; i++)
        extras.push_back(rows.at(candidate.row, i));
    if (layout.prototypes >= 0) {
        box.mask = mask_of(candidate.box, extras, outputs[layout.prototypes], input);
        return;
    }
    for (size_t i = 0, each = layout.keypoints[1]; i < extras.size(); i += each) {
        box.points.push_back({input.x_in_picture(extras[i]), input.y_in_picture(extras[i + 1]),
                              each > 2 ? extras[i + 2] : 1});
    }
}

} // namespace

std::vector<Box> find_boxes(const Task& task, const std::vector<Tensor>& outputs,
                            const Placement& placement) {
    const Detector& layout = task.decoder;
    const auto find = layout.form == "layers" ? of_layers
                      : layout.heads.empty()  ? of_matrices
                                              : of_heads;
    std::vector<Box> boxes;
    for (const Candidate& x : suppressed(task, find(task, outputs, placement))) {
        boxes.push_back({{x.index, class_name(task, x.index), x.score},
                         placement.x_in_picture(x.box[0]),
                         placement.y_in_picture(x.box[1]),
                         placement.x_in_picture(x.box[2]),
                         placement.y_in_picture(x.box[3]),
                         x.angle,
                         {},
                         {}});
        if (layout.prototypes >= 0 || !layout.keypoints.empty())
            add_shape(layout, outputs, x, placement, boxes.back());
    }
    return boxes;
}

} // namespace quantmodel

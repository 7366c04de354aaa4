// From a picture to the tensor that the model was calibrated and judged on.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "steps.h"

namespace quantmodel {
namespace {

constexpr double kMostPixels = 1 << 28;
constexpr int kGrey = 114; // Around a letterbox.
constexpr int kFractionBits = 22;

// Pixels of `channels` bytes each, in memory of its own or in the caller's.
struct Image {
    std::vector<uint8_t> memory;
    const uint8_t* pixels = nullptr;
    int width = 0, height = 0, channels = 0;
    size_t stride = 0;

    const uint8_t* at(int x, int y) const { return pixels + y * stride + x * channels; }
    uint8_t* row(int y) { return memory.data() + y * stride; }
};

Image blank(int width, int height, int channels) {
    const size_t stride = static_cast<size_t>(width) * channels;
    Image image{std::vector<uint8_t>(stride * height), nullptr, width, height, channels, stride};
    image.pixels = image.memory.data();
    return image;
}

// The places along a side that ncnn's resizing reads: two for each that it writes.
std::vector<int> places_read(int from, int to) {
    std::vector<int> found;
    for (int i = 0; i < to; i++) {
        const int first = static_cast<int>((i + 0.5) * from / to - 0.5);
        const int unread = found.empty() ? 0 : found.back() + 1;
        for (int x = std::max(first, unread); x < std::min(first + 2, from); x++)
            found.push_back(x);
    }
    return found;
}

// By the formula of ncnn's yuv420sp2rgb. Only what a resizing to this size reads is converted.
Image from_nv21(const Image& given, int width, int height) {
    const auto level = [](int sum) { return static_cast<uint8_t>(std::clamp(sum >> 6, 0, 255)); };
    const std::vector<int> columns = places_read(given.width, width);
    Image rgb = blank(given.width, given.height, 3);
    for (int y : places_read(given.height, height)) {
        const uint8_t *luma = given.at(0, y), *chroma = given.at(0, given.height + y / 2);
        uint8_t* row = rgb.row(y);
        for (int x : columns) {
            const int grey = luma[x] * 64, v = chroma[x & ~1] - 128, u = chroma[x | 1] - 128;
            row[3 * x] = level(grey + 90 * v);
            row[3 * x + 1] = level(grey - 46 * v - 22 * u);
            row[3 * x + 2] = level(grey + 113 * u);
        }
    }
    return rgb;
}

// With the weights of red, green and blue, and what is added to round, all in 65536ths.
Image to_grey(const Image& image, int red, int green, int blue, int rounding) {
    Image grey = blank(image.width, image.height, 1);
    for (int y = 0; y < image.height; y++) {
        for (int x = 0; x < image.width; x++) {
            const uint8_t* p = image.at(x, y);
            grey.row(y)[x] =
                static_cast<uint8_t>((p[0] * red + p[1] * green + p[2] * blue + rounding) >> 16);
        }
    }
    return grey;
}

// The pixels that one resized pixel is made of, and their weights in fixed point.
struct Taps {
    int first = 0;
    std::vector<int> weights;
};

double kernel(double x, bool is_cubic) {
    x = std::abs(x);
    if (!is_cubic) return std::max(1 - x, 0.0);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// For `count` places from `start` on. The kernel widens as the picture shrinks, which antialiases.
std::vector<Taps> taps(int from, int to, int start, int count, bool is_cubic) {
    const double step = static_cast<double>(from) / to, width = std::max(step, 1.0);
    const double reach = width * (is_cubic ? 2 : 1);
    std::vector<Taps> found(count);
    for (int i = 0; i < count; i++) {
        const double centre = (start + i + 0.5) * step;
        const int first = found[i].first = std::max(static_cast<int>(centre - reach + 0.5), 0);
        const int last = std::min(static_cast<int>(centre + reach + 0.5), from);
        const auto weight = [&](int x) { return kernel((x - centre + 0.5) / width, is_cubic); };
        double sum = 0;
        for (int x = first; x < last; x++) sum += weight(x);
        for (int x = first; x < last; x++) {
            found[i].weights.push_back(
                static_cast<int>(std::lround(weight(x) / sum * (1 << kFractionBits))));
        }
    }
    return found;
}

uint8_t to_byte(int sum) {
    return static_cast<uint8_t>(
        std::clamp((sum + (1 << (kFractionBits - 1))) >> kFractionBits, 0, 255));
}

// Only the part that these taps cover: along the rows first, and to bytes after each pass.
Image antialiased(const Image& image, const std::vector<Taps>& across,
                  const std::vector<Taps>& down) {
    const int channels = std::min(image.channels, 3), width = static_cast<int>(across.size());
    const int top = down[0].first,
              bottom = down.back().first + static_cast<int>(down.back().weights.size());
    Image narrow = blank(width, bottom - top, channels);
    for (int y = top; y < bottom; y++) {
        uint8_t* to = narrow.row(y - top);
        for (const Taps& tap : across) {
            const uint8_t* from = image.at(tap.first, y);
            const int second = channels / 3, third = 2 * second; // Grey reads its one channel.
            int sums[3] = {};
            for (int weight : tap.weights) {
                sums[0] += weight * from[0];
                sums[1] += weight * from[second];
                sums[2] += weight * from[third];
                from += image.channels;
            }
            to = std::transform(sums, sums + channels, to, to_byte);
        }
    }
    Image resized = blank(width, static_cast<int>(down.size()), channels);
    for (int y = 0; y < resized.height; y++) {
        std::vector<int> sums(resized.stride);
        int row = down[y].first - top;
        for (int weight : down[y].weights) {
            const uint8_t* from = narrow.row(row++);
            for (size_t i = 0; i < sums.size(); i++) sums[i] += weight * from[i];
        }
        std::transform(sums.begin(), sums.end(), resized.row(y), to_byte);
    }
    return resized;
}

Image resized_by_ncnn(const Image& image, int width, int height) {
    if (image.width == 1 || image.height == 1) { // It reads two pixels along each side.
        Image wider = blank(std::max(image.width, 2), std::max(image.height, 2), image.channels);
        for (int y = 0; y < wider.height; y++) {
            for (int x = 0; x < wider.width; x++) {
                const uint8_t* from = image.at(x % image.width, y % image.height);
                std::memcpy(wider.row(y) + x * image.channels, from, image.channels);
            }
        }
        return resized_by_ncnn(wider, width, height);
    }
    Image resized = blank(width, height, image.channels);
    const int from = static_cast<int>(image.stride), to = static_cast<int>(resized.stride);
    if (image.channels == 3) {
        ncnn::resize_bilinear_c3(image.pixels, image.width, image.height, from, resized.row(0),
                                 width, height, to);
    } else {
        ncnn::resize_bilinear_c4(image.pixels, image.width, image.height, from, resized.row(0),
                                 width, height, to);
    }
    return resized;
}

// One channel of a row. With a constant step, the compiler vectorizes it.
template <int kStep>
void normalize(const uint8_t* from, int count, float mean, float deviation, float* __restrict to) {
    for (int x = 0; x < count; x++) to[x] = (from[x * kStep] - mean) / deviation;
}

std::string sides(int width, int height) {
    return std::to_string(width) + " x " + std::to_string(height);
}

std::string view(const Picture& picture, Image& image) {
    if (!picture.pixels || picture.width < 1 || picture.height < 1) return "The picture is empty.";
    const std::string start = "The picture is " + sides(picture.width, picture.height);
    if (static_cast<double>(picture.width) * picture.height > kMostPixels) {
        return start + ", which is past the limit of 268 million pixels.";
    }
    const bool is_nv21 = picture.format == Format::NV21;
    const int channels = is_nv21 ? 1 : picture.format == Format::RGB ? 3 : 4;
    const int row = picture.width * channels, stride = picture.stride ? picture.stride : row;
    if (is_nv21 && (picture.width % 2 || picture.height % 2))
        return start + ", and NV21 has even sides.";
    if (stride < row) return start + ", so its stride must be " + std::to_string(row) + " or more.";
    const int rows = is_nv21 ? picture.height * 3 / 2 : picture.height;
    const uint64_t needed = static_cast<uint64_t>(stride) * (rows - 1) + row;
    if (picture.size < needed) {
        return start + ", which takes " + std::to_string(needed) + " bytes, and it has " +
               std::to_string(picture.size) + ".";
    }
    image = {
        {}, picture.pixels, picture.width, picture.height, channels, static_cast<size_t>(stride)};
    return "";
}

} // namespace

Placement place(const Photos& photos, int width, int height) {
    double ratio = 1;
    if (photos.resize) {
        ratio = static_cast<double>(photos.resize) / std::min(width, height);
    } else if (photos.fit != "crop" && (photos.width || photos.height)) {
        ratio = std::min(photos.width ? static_cast<double>(photos.width) / width : HUGE_VAL,
                         photos.height ? static_cast<double>(photos.height) / height : HUGE_VAL);
    }
    const auto scaled = [&](int side) {
        return static_cast<int>(std::clamp(std::nearbyint(side * ratio), 1.0, kMostPixels));
    };
    const bool stretches =
        !photos.resize && photos.fit == "stretch" && photos.width && photos.height;
    Placement found;
    found.scaled_width = stretches ? photos.width : scaled(width);
    found.scaled_height = stretches ? photos.height : scaled(height);
    found.width = photos.width ? photos.width : found.scaled_width;
    found.height = photos.height ? photos.height : found.scaled_height;
    found.left = (found.width - found.scaled_width) / 2;
    found.top = (found.height - found.scaled_height) / 2;
    found.scale_x = static_cast<double>(found.scaled_width) / width;
    found.scale_y = static_cast<double>(found.scaled_height) / height;
    return found;
}

std::string prepare_picture(const Photos& photos, const Picture& picture, Tensor& input) {
    Image image;
    if (std::string fault = view(picture, image); !fault.empty()) return fault;
    const Placement at = place(photos, picture.width, picture.height);
    const std::string start = "The picture becomes " + sides(at.scaled_width, at.scaled_height);
    if (static_cast<double>(at.scaled_width) * at.scaled_height > kMostPixels) {
        return start + ", which is past the limit of 268 million pixels.";
    }
    if (photos.fit != "letterbox" && (at.scaled_width < at.width || at.scaled_height < at.height)) {
        return start + ", which is too small for a crop of " + sides(at.width, at.height) + ".";
    }
    // The part of the resized picture that is kept, and where it starts in `image`.
    const int width = std::min(at.width, at.scaled_width),
              height = std::min(at.height, at.scaled_height);
    int left = std::max(-at.left, 0), top = std::max(-at.top, 0);
    const bool is_grey = photos.channels == "GRAY", is_cubic = photos.resample == "bicubic";
    const bool antialiases = photos.resample != "ncnn";
    if (picture.format == Format::NV21) {
        image = antialiases ? from_nv21(image, image.width, image.height)
                            : from_nv21(image, at.scaled_width, at.scaled_height);
    }
    if (!antialiases) {
        if (at.scaled_width != image.width || at.scaled_height != image.height) {
            image = resized_by_ncnn(image, at.scaled_width, at.scaled_height);
        }
        if (is_grey) image = to_grey(image, 77 << 8, 150 << 8, 29 << 8, 0);
    } else {
        if (is_grey) image = to_grey(image, 19595, 38470, 7471, 1 << 15);
        image = antialiased(image, taps(image.width, at.scaled_width, left, width, is_cubic),
                            taps(image.height, at.scaled_height, top, height, is_cubic));
        left = top = 0;
    }

    const int channels = is_grey ? 1 : 3;
    const bool is_planar = photos.layout == "CHW";
    const size_t pixels = static_cast<size_t>(at.width) * at.height;
    input.shape = {at.height, at.width};
    input.shape.insert(is_planar ? input.shape.begin() : input.shape.end(), channels);
    input.values.resize(pixels * channels);
    const auto of_row = image.channels == 1   ? normalize<1>
                        : image.channels == 3 ? normalize<3>
                                              : normalize<4>;
    for (int c = 0; c < channels; c++) {
        const float mean = photos.mean[c], deviation = photos.std[c];
        float* plane = input.values.data() + c * pixels;
        if (photos.fit == "letterbox") std::fill_n(plane, pixels, (kGrey - mean) / deviation);
        for (int y = 0; y < height; y++) {
            const uint8_t* from = image.at(left, top + y) + (photos.channels == "BGR" ? 2 - c : c);
            float* row = plane + static_cast<size_t>(y + std::max(at.top, 0)) * at.width;
            of_row(from, width, mean, deviation, row + std::max(at.left, 0));
        }
    }
    if (!is_planar) {
        const std::vector<float> planes = input.values;
        for (int c = 0; c < channels; c++) {
            for (size_t i = 0; i < pixels; i++)
                input.values[i * channels + c] = planes[c * pixels + i];
        }
    }
    return "";
}

} // namespace quantmodel

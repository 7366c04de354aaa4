// The terms in which settings.h states the inputs that the model is right for.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "spec.h"

namespace quantmodel {

using Inputs = std::vector<const Tensor*>;

inline double size(const Inputs& in, int index, int axis) { return in[index]->shape[axis]; }
inline double least(const Inputs& in, int index) {
    return *std::min_element(in[index]->values.begin(), in[index]->values.end());
}
inline double most(const Inputs& in, int index) {
    return *std::max_element(in[index]->values.begin(), in[index]->values.end());
}
inline double quotient(double a, double b) { return std::floor(a / b); }
inline double modulo(double a, double b) { return a - b * quotient(a, b); }
inline bool among(double a, std::initializer_list<double> choices) {
    return std::find(choices.begin(), choices.end(), a) != choices.end();
}

} // namespace quantmodel

// The native half of Model.java. A reply is a string of bytes, which that class reads back.
#include <jni.h>

#include "model.h"

namespace quantmodel {
namespace {

Model& model(jlong handle) { return *reinterpret_cast<Model*>(handle); }

template <typename Container> Container bytes_of(JNIEnv* env, jobject given) {
    const auto array = static_cast<jbyteArray>(given);
    Container bytes(env->GetArrayLength(array), 0);
    env->GetByteArrayRegion(array, 0, static_cast<jsize>(bytes.size()),
                            reinterpret_cast<jbyte*>(bytes.data()));
    return bytes;
}

// Numbers take four bytes each, and a list starts with its length.
class Writer {
  public:
    template <typename... Numbers> void numbers(Numbers... values) {
        (append(&values, sizeof values), ...);
    }
    template <typename Container> void plain(const Container& values) {
        numbers(static_cast<int>(values.size()));
        append(values.data(), values.size() * sizeof values[0]);
    }
    template <typename Item> void list(const std::vector<Item>& items) {
        numbers(static_cast<int>(items.size()));
        for (const Item& item : items) write(item);
    }
    void write(const Class& x) {
        numbers(x.index, x.score);
        plain(x.name);
    }
    void write(const Point& x) { numbers(x.x, x.y, x.score); }
    void write(const Mask& x) {
        numbers(x.width, x.height, x.left, x.top, x.right, x.bottom);
        plain(x.values);
    }
    void write(const Box& x) {
        write(static_cast<const Class&>(x));
        numbers(x.left, x.top, x.right, x.bottom, x.angle);
        list(x.points);
        write(x.mask);
    }
    void write(const Tensor& x) {
        plain(x.name);
        plain(x.shape);
        plain(x.values);
    }
    jbyteArray to_java(JNIEnv* env) const {
        const auto size = static_cast<jsize>(bytes_.size());
        jbyteArray array = env->NewByteArray(size);
        if (array)
            env->SetByteArrayRegion(array, 0, size, reinterpret_cast<const jbyte*>(bytes_.data()));
        return array;
    }

  private:
    void append(const void* data, size_t size) {
        if (size) bytes_.append(static_cast<const char*>(data), size);
    }
    std::string bytes_;
};

// The error, which is empty after a success, and then the result.
jbyteArray reply(JNIEnv* env, jlong handle, bool is_done, const Result& result = {}) {
    Writer writer;
    writer.plain(is_done ? std::string() : model(handle).error());
    writer.list(result.classes);
    writer.list(result.boxes);
    writer.write(result.mask);
    writer.plain(result.embedding);
    writer.list(result.tensors);
    return writer.to_java(env);
}

} // namespace

extern "C" {

JNIEXPORT jlong JNICALL Java_quantmodel_Model_create(JNIEnv*, jclass, jint threads) {
    Model* made = new Model();
    if (threads > 0) made->options().num_threads = threads;
    return reinterpret_cast<jlong>(made);
}

JNIEXPORT void JNICALL Java_quantmodel_Model_destroy(JNIEnv*, jclass, jlong handle) {
    delete &model(handle);
}

JNIEXPORT void JNICALL Java_quantmodel_Model_forget(JNIEnv*, jclass, jlong handle) {
    model(handle).reset();
}

JNIEXPORT jbyteArray JNICALL Java_quantmodel_Model_loadFolder(JNIEnv* env, jclass, jlong handle,
                                                              jbyteArray folder) {
    return reply(env, handle, model(handle).load(bytes_of<std::string>(env, folder)));
}

JNIEXPORT jbyteArray JNICALL Java_quantmodel_Model_loadBytes(JNIEnv* env, jclass, jlong handle,
                                                             jbyteArray param, jbyteArray bin) {
    const auto weights = bytes_of<std::vector<uint8_t>>(env, bin);
    return reply(
        env, handle,
        model(handle).load(bytes_of<std::string>(env, param), weights.data(), weights.size()));
}

JNIEXPORT jbyteArray JNICALL Java_quantmodel_Model_runPicture(JNIEnv* env, jclass, jlong handle,
                                                              jbyteArray given, jint width,
                                                              jint height, jint format,
                                                              jint stride) {
    const auto pixels = bytes_of<std::vector<uint8_t>>(env, given);
    const Picture picture{pixels.data(), pixels.size(), width, height, static_cast<Format>(format),
                          stride};
    Result result;
    return reply(env, handle, model(handle).run(picture, result), result);
}

JNIEXPORT jbyteArray JNICALL Java_quantmodel_Model_runTensors(JNIEnv* env, jclass, jlong handle,
                                                              jobjectArray names,
                                                              jobjectArray shapes,
                                                              jobjectArray values) {
    std::vector<Tensor> inputs(env->GetArrayLength(names));
    for (jsize i = 0; i < static_cast<jsize>(inputs.size()) && env->PushLocalFrame(3) == 0; i++) {
        const auto shape = static_cast<jintArray>(env->GetObjectArrayElement(shapes, i));
        const auto floats = static_cast<jfloatArray>(env->GetObjectArrayElement(values, i));
        const jsize rank = env->GetArrayLength(shape), count = env->GetArrayLength(floats);
        inputs[i] = {bytes_of<std::string>(env, env->GetObjectArrayElement(names, i)),
                     std::vector<int>(rank), std::vector<float>(count)};
        env->GetIntArrayRegion(shape, 0, rank, reinterpret_cast<jint*>(inputs[i].shape.data()));
        env->GetFloatArrayRegion(floats, 0, count, inputs[i].values.data());
        env->PopLocalFrame(nullptr);
    }
    Result result;
    return reply(env, handle, model(handle).run(inputs, result), result);
}

} // extern "C"
} // namespace quantmodel

package quantmodel;

import java.io.File;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/**
 * The model, from a picture or from tensors to its task's result. cpp/model.h explains each field.
 *
 * <p>A wrong file or input is an {@link IllegalArgumentException} that says why.
 */
public final class Model implements AutoCloseable {
    static {
        System.loadLibrary("quantmodel_jni");
    }

    public enum Format { RGB, RGBA, NV21 }

    public static final class Tensor {
        public final String name;
        public final int[] shape;
        public final float[] values;

        public Tensor(String name, int[] shape, float[] values) {
            this.name = Objects.requireNonNull(name);
            this.shape = Objects.requireNonNull(shape);
            this.values = Objects.requireNonNull(values);
        }
    }

    public static final class Mask {
        public final int width, height;
        public final float left, top, right, bottom;
        public final int[] values;

        private Mask(ByteBuffer in) {
            width = in.getInt();
            height = in.getInt();
            left = in.getFloat();
            top = in.getFloat();
            right = in.getFloat();
            bottom = in.getFloat();
            values = ints(in);
        }
    }

    public static class Label {
        public final int index;
        public final float score;
        public final String name;

        private Label(ByteBuffer in) {
            index = in.getInt();
            score = in.getFloat();
            name = text(in);
        }
    }

    public static final class Point {
        public final float x, y, score;

        private Point(ByteBuffer in) {
            x = in.getFloat();
            y = in.getFloat();
            score = in.getFloat();
        }
    }

    public static final class Box extends Label {
        public final float left, top, right, bottom, angle;
        public final List<Point> points = new ArrayList<>();
        public final Mask mask;

        private Box(ByteBuffer in) {
            super(in);
            left = in.getFloat();
            top = in.getFloat();
            right = in.getFloat();
            bottom = in.getFloat();
            angle = in.getFloat();
            for (int count = in.getInt(); count > 0; count--) points.add(new Point(in));
            mask = new Mask(in);
        }
    }

    public static final class Result {
        public final List<Label> classes = new ArrayList<>();
        public final List<Box> boxes = new ArrayList<>();
        public final Mask mask;
        public final float[] embedding;
        public final List<Tensor> tensors = new ArrayList<>();

        private Result(byte[] reply) {
            ByteBuffer in = ByteBuffer.wrap(reply).order(ByteOrder.nativeOrder());
            String error = text(in);
            if (!error.isEmpty()) throw new IllegalArgumentException(error);
            for (int count = in.getInt(); count > 0; count--) classes.add(new Label(in));
            for (int count = in.getInt(); count > 0; count--) boxes.add(new Box(in));
            mask = new Mask(in);
            embedding = floats(in);
            for (int count = in.getInt(); count > 0; count--) {
                tensors.add(new Tensor(text(in), ints(in), floats(in)));
            }
        }
    }

    private long handle;

    /** Loads model.param and model.bin from a folder. With 0 threads, ncnn chooses. */
    public Model(File folder, int threads) {
        byte[] path = folder.getPath().getBytes(StandardCharsets.UTF_8);
        handle = create(threads);
        requireLoaded(loadFolder(handle, path));
    }

    /** Loads their contents, as an Android application reads them from its assets. */
    public Model(byte[] param, byte[] bin, int threads) {
        Objects.requireNonNull(param);
        Objects.requireNonNull(bin);
        handle = create(threads);
        requireLoaded(loadBytes(handle, param, bin));
    }

    /** The stride is the bytes from one row to the next, or 0 if there is no gap. */
    public synchronized Result run(byte[] pixels, int width, int height, Format format, int stride) {
        Objects.requireNonNull(pixels);
        return new Result(runPicture(open(), pixels, width, height, format.ordinal(), stride));
    }

    /** The inputs go by name. A state that is left out is the last run's. */
    public synchronized Result run(Tensor... inputs) {
        byte[][] names = new byte[inputs.length][];
        int[][] shapes = new int[inputs.length][];
        float[][] values = new float[inputs.length][];
        for (int i = 0; i < inputs.length; i++) {
            names[i] = inputs[i].name.getBytes(StandardCharsets.UTF_8);
            shapes[i] = inputs[i].shape;
            values[i] = inputs[i].values;
        }
        return new Result(runTensors(open(), names, shapes, values));
    }

    /** Forgets the states, to start another stream. */
    public synchronized void reset() {
        forget(open());
    }

    @Override
    public synchronized void close() {
        if (handle != 0) destroy(handle);
        handle = 0;
    }

    private long open() {
        if (handle == 0) throw new IllegalStateException("The model is closed.");
        return handle;
    }

    private void requireLoaded(byte[] reply) {
        try {
            new Result(reply);
        } catch (IllegalArgumentException error) {
            close();
            throw error;
        }
    }

    private static String text(ByteBuffer in) {
        byte[] bytes = new byte[in.getInt()];
        in.get(bytes);
        return new String(bytes, StandardCharsets.UTF_8);
    }

    private static int[] ints(ByteBuffer in) {
        int[] values = new int[in.getInt()];
        in.asIntBuffer().get(values);
        in.position(in.position() + 4 * values.length);
        return values;
    }

    private static float[] floats(ByteBuffer in) {
        float[] values = new float[in.getInt()];
        in.asFloatBuffer().get(values);
        in.position(in.position() + 4 * values.length);
        return values;
    }

    private static native long create(int threads);

    private static native void destroy(long handle);

    private static native void forget(long handle);

    private static native byte[] loadFolder(long handle, byte[] folder);

    private static native byte[] loadBytes(long handle, byte[] param, byte[] bin);

    private static native byte[] runPicture(
            long handle, byte[] pixels, int width, int height, int format, int stride);

    private static native byte[] runTensors(
            long handle, byte[][] names, int[][] shapes, float[][] values);
}

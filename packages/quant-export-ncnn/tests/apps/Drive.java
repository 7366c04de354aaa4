import java.io.File;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Scanner;
import quantmodel.Model;

/** An application for the tests, which answers as drive.cpp does. */
public class Drive {
    static String all(Object... items) {
        return Arrays.stream(items).map(Drive::json).toList().toString();
    }

    static String json(Object item) {
        if (item instanceof String x) return Arrays.toString(x.getBytes(StandardCharsets.UTF_8));
        if (item instanceof int[] x) return Arrays.toString(x);
        if (item instanceof float[] x) return Arrays.toString(x);
        if (item instanceof List<?> x) return all(x.toArray());
        if (item instanceof Model.Mask x) return all(x.height, x.left, x.top, x.right, x.bottom, x.values);
        if (item instanceof Model.Point x) return all(x.x, x.y, x.score);
        if (item instanceof Model.Tensor x) return all(x.name, x.shape);
        if (item instanceof Model.Box x) {
            return all(List.of(x.index, x.name, x.score), x.left, x.top, x.right, x.bottom, x.angle, x.points, x.mask);
        }
        if (item instanceof Model.Label x) return all(x.index, x.name, x.score);
        return item.toString();
    }

    static Model.Tensor[] tensors(Scanner words, byte[] bytes) {
        FloatBuffer in = ByteBuffer.wrap(bytes).order(ByteOrder.nativeOrder()).asFloatBuffer();
        List<Model.Tensor> tensors = new ArrayList<>();
        while (words.hasNext()) {
            String name = words.next();
            int[] shape = new int[words.nextInt()];
            Arrays.setAll(shape, axis -> words.nextInt());
            float[] values = new float[Arrays.stream(shape).reduce(1, (a, b) -> a * b)];
            in.get(values);
            tensors.add(new Model.Tensor(name, shape, values));
        }
        return tensors.toArray(Model.Tensor[]::new);
    }

    static String answer(Model model, Scanner words) throws Exception {
        String kind = words.next();
        if (kind.equals("reset")) {
            model.reset();
            return "";
        }
        String path = words.next();
        byte[] bytes = Files.readAllBytes(Path.of(path));
        Model.Result x = kind.equals("tensors")
                ? model.run(tensors(words, bytes))
                : model.run(bytes, words.nextInt(), words.nextInt(), Model.Format.values()[words.nextInt()], words.nextInt());
        int count = x.tensors.stream().mapToInt(tensor -> tensor.values.length).sum();
        ByteBuffer out = ByteBuffer.allocate(4 * count).order(ByteOrder.nativeOrder());
        FloatBuffer values = out.asFloatBuffer();
        x.tensors.forEach(tensor -> values.put(tensor.values));
        Files.write(Path.of(path + ".out"), out.array());
        return all(x.classes, x.boxes, x.mask, x.embedding, x.tensors);
    }

    public static void main(String[] given) throws Exception {
        byte[] param = Files.readAllBytes(Path.of(given[0], "model.param"));
        byte[] bin = Files.readAllBytes(Path.of(given[0], "model.bin"));
        try (Model model = given[1].equals("files") ? new Model(new File(given[0]), 1) : new Model(param, bin, 1)) {
            for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); ) {
                try {
                    System.out.println(answer(model, new Scanner(lines.nextLine())));
                } catch (IllegalArgumentException error) {
                    System.out.println(all(error.getMessage()));
                }
            }
        } catch (IllegalArgumentException error) {
            System.out.println(all(error.getMessage()));
        }
    }
}

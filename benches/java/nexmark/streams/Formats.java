import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.JavaType;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import com.fasterxml.jackson.databind.json.JsonMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.common.serialization.Serdes;

/** JSON for the input and the results, and cheaper binary forms for repartition topics and stores. */
final class Formats {
    static final ObjectMapper MAPPER = JsonMapper.builder()
        .propertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
        .disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES)
        .build();

    /** The numbers that a query computes with, beside the JSON that it only passes on. */
    record Row(long[] numbers, byte[] json) {
        static Row of(Object passedOn, long... numbers) {
            return new Row(numbers, encode(passedOn));
        }
    }

    /** As keys, these sort as their numbers do, unless one is negative. */
    static final Serde<long[]> NUMBERS = serde(numbers -> {
        ByteBuffer bytes = ByteBuffer.allocate(numbers.length * Long.BYTES);
        for (long number : numbers) {
            bytes.putLong(number);
        }
        return bytes.array();
    }, bytes -> readNumbers(ByteBuffer.wrap(bytes), bytes.length / Long.BYTES));

    static final Serde<List<Row>> ROWS = serde(Formats::writeRows, Formats::readRows);
    static final Serde<Row> ROW = serde(row -> writeRows(List.of(row)), bytes -> readRows(bytes).get(0));

    static <T> Serde<T> json(Class<T> type) {
        return json(MAPPER.constructType(type));
    }

    static <T> Serde<T> json(JavaType type) {
        ObjectReader reader = MAPPER.readerFor(type);
        return serde(Formats::encode, bytes -> {
            try {
                return reader.readValue(bytes);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        });
    }

    static byte[] encode(Object value) {
        try {
            return MAPPER.writeValueAsBytes(value);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** One JSON object with the fields of two. */
    static byte[] merge(byte[] first, byte[] second) {
        byte[] both = Arrays.copyOf(first, first.length + second.length - 1);
        both[first.length - 1] = ',';
        System.arraycopy(second, 1, both, first.length, second.length - 1);
        return both;
    }

    private static <T> Serde<T> serde(Function<T, byte[]> write, Function<byte[], T> read) {
        return Serdes.serdeFrom(
            (topic, value) -> value == null ? null : write.apply(value),
            (topic, bytes) -> bytes == null ? null : read.apply(bytes));
    }

    private static long[] readNumbers(ByteBuffer bytes, int count) {
        long[] numbers = new long[count];
        for (int i = 0; i < count; i++) {
            numbers[i] = bytes.getLong();
        }
        return numbers;
    }

    private static byte[] writeRows(List<Row> rows) {
        int size = 0;
        for (Row row : rows) {
            size += 1 + row.numbers.length * Long.BYTES + Integer.BYTES + row.json.length;
        }
        ByteBuffer bytes = ByteBuffer.allocate(size);
        for (Row row : rows) {
            bytes.put((byte) row.numbers.length);
            for (long number : row.numbers) {
                bytes.putLong(number);
            }
            bytes.putInt(row.json.length).put(row.json);
        }
        return bytes.array();
    }

    private static List<Row> readRows(byte[] written) {
        List<Row> rows = new ArrayList<>();
        for (ByteBuffer bytes = ByteBuffer.wrap(written); bytes.hasRemaining();) {
            Row row = new Row(readNumbers(bytes, bytes.get()), new byte[bytes.getInt()]);
            bytes.get(row.json);
            rows.add(row);
        }
        return rows;
    }
}

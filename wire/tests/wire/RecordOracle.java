import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.stream.Collectors;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.internals.RecordHeader;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.record.internal.MemoryRecordsBuilder;
import org.apache.kafka.common.record.internal.Record;
import org.apache.kafka.common.record.internal.RecordBatch;
import org.apache.kafka.common.utils.Utils;

/**
 * Reads and writes record batches with Kafka's own codec, one for each line of input. java.rs has the form of the lines.
 */
public final class RecordOracle {
    private static final HexFormat HEX = HexFormat.of();

    private static String hex(byte[] bytes) {
        return bytes == null ? "-" : HEX.formatHex(bytes);
    }

    private static byte[] bytes(String hex) {
        return hex.equals("-") ? null : HEX.parseHex(hex);
    }

    private static String show(Record record) {
        String headers = Arrays.stream(record.headers())
            .map(it -> hex(it.key().getBytes(StandardCharsets.UTF_8)) + "=" + hex(it.value())).collect(Collectors.joining(","));
        return record.offset() + ":" + record.timestamp() + ":" + hex(Utils.toNullableArray(record.key())) + ":"
            + hex(Utils.toNullableArray(record.value())) + ":" + headers;
    }

    private static String read(String hex) {
        RecordBatch batch = MemoryRecords.readableRecords(ByteBuffer.wrap(bytes(hex))).firstBatch();
        batch.ensureValid();
        List<String> records = new ArrayList<>();
        batch.forEach(record -> records.add(show(record)));
        return batch.compressionType() + " " + batch.producerId() + " " + batch.producerEpoch() + " " + batch.baseSequence() + " "
            + batch.isTransactional() + " " + batch.lastOffset() + " " + batch.maxTimestamp() + " " + String.join(";", records);
    }

    private static String write(byte magic, String codec, long appendTime, String[] records) {
        TimestampType type = appendTime < 0 ? TimestampType.CREATE_TIME : TimestampType.LOG_APPEND_TIME;
        long first = Long.parseLong(records[0].split(":")[0]);
        MemoryRecordsBuilder builder =
            MemoryRecords.builder(ByteBuffer.allocate(1024), magic, Compression.of(codec).build(), type, first, appendTime);
        for (String record : records) {
            String[] fields = record.split(":", -1);
            Header[] headers = Arrays.stream(fields[4].split(",")).filter(it -> !it.isEmpty()).map(it -> it.split("=", -1))
                .map(it -> new RecordHeader(new String(bytes(it[0]), StandardCharsets.UTF_8), bytes(it[1]))).toArray(Header[]::new);
            builder.appendWithOffset(Long.parseLong(fields[0]), Long.parseLong(fields[1]), bytes(fields[2]), bytes(fields[3]), headers);
        }
        return hex(Utils.toArray(builder.build().buffer()));
    }

    public static void main(String[] args) {
        new BufferedReader(new InputStreamReader(System.in)).lines().map(line -> line.split(" ")).forEach(words ->
            System.out.println(words[0].equals("read") ? read(words[1])
                : write(Byte.parseByte(words[1]), words[2], Long.parseLong(words[3]), words[4].split(";"))));
    }
}

import java.io.FileReader;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.kstream.Repartitioned;

/** Counts by key, behind a repartition topic. Arguments: a properties file, the input and the output. */
public final class Counter {
    public static void main(String[] args) throws Exception {
        StreamsBuilder builder = new StreamsBuilder();
        builder.<String, String>stream(args[1]).repartition(Repartitioned.as("moved"))
            .groupByKey().count(Materialized.as("counts"))
            .toStream().to(args[2], Produced.with(Serdes.String(), Serdes.Long()));
        Properties settings = new Properties();
        settings.load(new FileReader(args[0]));
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        Runtime.getRuntime().addShutdownHook(new Thread(streams::close));
        streams.start();
    }
}

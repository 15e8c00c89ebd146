import java.time.Duration;
import org.apache.kafka.common.serialization.Serde;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.processor.StateStore;
import org.apache.kafka.streams.state.BuiltInDslStoreSuppliers;
import org.apache.kafka.streams.state.Stores;

/** Where the queries keep their state, and for how long they keep a window open. Every store has a cache. */
record State(StreamsBuilder builder, boolean inMemory, Duration grace) {
    /** Adds a store for a processor, and returns its name. */
    <K, V> String store(String name, Serde<K> key, Serde<V> value) {
        var supplier = inMemory ? Stores.inMemoryKeyValueStore(name) : Stores.persistentKeyValueStore(name);
        builder.addStateStore(Stores.keyValueStoreBuilder(supplier, key, value).withCachingEnabled());
        return name;
    }

    <K, V, S extends StateStore> Materialized<K, V, S> table(String name, Serde<K> key, Serde<V> value) {
        return Materialized.<K, V, S>as(name).withKeySerde(key).withValueSerde(value)
            .withStoreType(inMemory ? BuiltInDslStoreSuppliers.IN_MEMORY : BuiltInDslStoreSuppliers.ROCKS_DB);
    }
}

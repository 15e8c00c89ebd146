//! Checks a sample of a starting task's stored rows: that they decode, that lookups can find their keys, and how
//! those are partitioned. The module `placement` compares that with the keys of new input.

use millbeck_stores::{Layout, Now, Shape};

use super::{RowSample, Task};
use crate::flow::Failure;
use crate::placement::Feeder;

/// A starting task checks this many rows of each store.
const STORED_SAMPLES: usize = 64;

impl Task {
    /// Samples the rows that the stores hold already. New input must be partitioned as their keys are.
    pub(super) fn check_stored_rows(&self) -> Result<(), Failure> {
        let Self { graph, env, inputs, .. } = self;
        for (index, (plan, store)) in graph.stores.iter().zip(&env.state.stores).enumerate() {
            let feeds =
                |node| graph.store_sources[index].iter().any(|&it| graph.sources[it].node == node);
            let samplers = inputs.iter().zip(&env.samplers).filter(|it| feeds(it.0.source));
            let places = samplers.map(|(_, sampler)| sampler.place);
            let place = places.max_by_key(|it| it.partitions).filter(|it| it.partitions > 1);
            let mut sample = RowSample::new(plan);
            for (whole_key, value) in store.sample(STORED_SAMPLES, Now::default()) {
                let key = match plan.layout.shape {
                    Shape::KeyValue => whole_key.clone(),
                    _ => Layout::user_key(&whole_key),
                };
                if !matches!(plan.layout.shape, Shape::Versioned { .. }) {
                    sample.add_row(&whole_key, &key, &value);
                    plan.check_found_by(&key)
                        .map_err(|it| Failure::of_store(it.in_task(env.task)))?;
                }
                let (Some(place), placements) = (place, &env.settings.placements) else { continue };
                placements.note_written(plan, plan.serdes.partition_key(&key), place);
                placements
                    .note(plan, Feeder::Stored, &key, place)
                    .map_err(|it| it.in_task(env.task))?;
            }
            sample
                .require_some(&env.settings)
                .map_err(|it| Failure::of_store(it.in_task(env.task)))?;
        }
        Ok(())
    }
}

//! What the instances take of the machine together, over time.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use crate::NODES;
use crate::instances::Instances;

const INTERVAL: Duration = Duration::from_secs(2);
const MEASURES: [&str; 4] = ["memory, MB", "threads", "descriptors", "disk, MB"];
/// How much the last third may be above the middle one. A steady leak from nothing gives 67%.
const TOLERANCE: f64 = 0.15;

#[derive(Default)]
pub struct Usage {
    samples: Vec<[f64; 4]>,
    sampled: Option<Instant>,
}

fn measure(instances: &Instances, node: usize) -> Option<[f64; 4]> {
    let process = format!("/proc/{}", instances.id(node)?);
    let status = std::fs::read_to_string(format!("{process}/status")).ok()?;
    let field = |name: &str| -> Option<f64> {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    let descriptors = std::fs::read_dir(format!("{process}/fd")).ok()?.count();
    let blocks: u64 =
        instances.files(node).iter().flat_map(|it| it.metadata()).map(|it| it.blocks()).sum();
    Some([
        field("VmRSS:")? / 1024.0,
        field("Threads:")?,
        descriptors as f64,
        blocks as f64 / 2048.0,
    ])
}

impl Usage {
    pub fn sample(&mut self, instances: &Instances) {
        if self.sampled.is_none_or(|last| last.elapsed() >= INTERVAL) {
            let each: Option<Vec<_>> = (0..NODES).map(|node| measure(instances, node)).collect();
            self.samples.extend(
                each.map(|each| std::array::from_fn(|it| each.iter().map(|one| one[it]).sum())),
            );
            self.sampled = Some(Instant::now());
        }
    }

    /// Prints the medians, and tells whether they have levelled off.
    pub fn report(&self) -> bool {
        println!("{:<12}  median in each third of the run", "");
        let mut level = true;
        for (index, name) in MEASURES.iter().enumerate() {
            let [first, middle, last] = [0, 1, 2].map(|third| {
                let [from, to] = [third, third + 1].map(|it| it * self.samples.len() / 3);
                let mut values = Vec::from_iter(self.samples[from..to].iter().map(|it| it[index]));
                values.sort_by(f64::total_cmp);
                values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
            });
            let holds = last <= middle * (1.0 + TOLERANCE);
            println!(
                "{name:<12}{first:8.0}{middle:8.0}{last:8.0}  {}",
                if holds { "level" } else { "GROWING" }
            );
            level &= holds;
        }
        level
    }
}

//! libFuzzer around the target that `MILLBECK_FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<millbeck_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("MILLBECK_FUZZ_TARGET").unwrap_or_default();
    millbeck_fuzz::TARGETS.iter().find(|it| it.0 == name).expect("there is no such target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));

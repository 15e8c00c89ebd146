//! The names of Millbeck's own *memos*, which are named numbers in the metadata of a task's offsets, and what each
//! memo is about. `docs/formats.md` lists them all.

use millbeck_core::partitioner::hash_key;

/// The memo that distinguishes one reset of the application from another. `millbeck reset` commits it, and
/// the tasks commit it again unchanged.
pub const RESET_MEMO: &str = "millbeck.reset";
/// The memo with the stream time. It is committed only if stream time can differ from the highest partition
/// time.
pub const STREAM_TIME: &str = "millbeck.time";
/// The prefix of the memo that names the partition which holds time back. The topic's name follows the
/// prefix, and the memo's number is the partition.
pub const HELD_BY: &str = "millbeck.held-by ";
/// The memo of a task that has stores without a changelog. Its number is the time since which the task has run on
/// the instance that holds those stores.
pub const HELD_SINCE: &str = "millbeck.held-since";
/// The prefix of a memo that holds a changelog's end offset. The hash of the topic's id follows, and then a space
/// and the leader epoch, if that is known.
pub const CHANGELOG_END: &str = "~e";
/// The prefix of a copy of a memo, which a task carries for a store that has moved to another sub-topology.
pub const CARRIED: &str = "~>";

/// The kinds of memo that have a short name: a prefix for the kind, and a hash of the name of the clock,
/// store or topic. The metadata has no room for the full names.
#[derive(Clone, Copy)]
pub enum Kind {
    /// The highest timestamp that a clock has seen, if its time is earlier.
    Seen,
    /// The time from which a store's retention counts back.
    StoreTime,
    /// How far in time the output to a repartition topic has got.
    Watermark,
    /// The earliest timestamp that waits in a buffer on the way to that topic.
    Hold,
    /// How many records have been written to that topic.
    Written,
    /// A watermark of an input that holds from some offset on. A space and that offset follow the name.
    FutureWatermark,
    /// The time that another memo had for some keys before a rescale. Which keys those are follows the name.
    Floor,
}

impl Kind {
    /// What the names of this kind begin with.
    pub const fn prefix(self) -> &'static str {
        match self {
            Self::Seen => "~s",
            Self::StoreTime => "~r",
            Self::Watermark => "~w",
            Self::Hold => "~h",
            Self::Written => "~n",
            Self::FutureWatermark => "~u",
            Self::Floor => "~f",
        }
    }
}

/// The memo's name for this kind of fact about the clock, store or topic `name`.
pub fn short_name(kind: Kind, name: &str) -> String {
    format!("{}{:08x}", kind.prefix(), hash_key(name.as_bytes()))
}

/// What a memo is about, and so how long it holds. Each scope outlasts those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// No result depends on the memo, so it gives way when the metadata is full.
    Hint,
    /// The memo is about the present internal topics or state directories. The restore of a savepoint voids it.
    Run,
    /// The memo is about a task's inputs and outputs. It stays behind when a store moves to another sub-topology.
    Task,
    /// The memo is an operator's, and moves with the operator's store.
    Operator,
}

impl Scope {
    /// The first prefix that fits a name gives its scope.
    const BY_PREFIX: [(&str, Self); 10] = [
        (HELD_BY, Self::Hint),
        (Kind::FutureWatermark.prefix(), Self::Hint),
        (CHANGELOG_END, Self::Run),
        (HELD_SINCE, Self::Run),
        (RESET_MEMO, Self::Run),
        ("millbeck.", Self::Task),
        (Kind::Watermark.prefix(), Self::Task),
        (Kind::Hold.prefix(), Self::Task),
        (Kind::Written.prefix(), Self::Task),
        (CARRIED, Self::Task),
    ];

    /// The scope of the memo `name`.
    pub fn of(name: &str) -> Self {
        let mut known = Self::BY_PREFIX.into_iter();
        known.find(|(prefix, _)| name.starts_with(prefix)).map_or(Self::Operator, |it| it.1)
    }
}

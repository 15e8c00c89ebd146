//! A *hold*: a moment in which an instance writes nothing, so that a savepoint can take its cut.
//!
//! A hold is only advice. The savepoint checks for itself that nothing was written.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// No request holds an instance for longer than this.
const LONGEST: Duration = Duration::from_secs(10);

/// When the latest hold ends. The group's member sets that, and the committer obeys it.
#[derive(Default)]
pub(crate) struct Hold(watch::Sender<Option<Instant>>);

impl Hold {
    /// Holds writes back for `span` from now. A span of zero ends the hold.
    pub fn set(&self, span: Duration) {
        self.0.send_replace(Some(Instant::now() + span.min(LONGEST)));
    }

    /// Waits until a hold is in force.
    pub async fn begun(&self) {
        let _ = self.0.subscribe().wait_for(|end| *end > Some(Instant::now())).await;
    }

    /// Waits until no hold is in force.
    pub async fn ended(&self) {
        let mut ends = self.0.subscribe();
        loop {
            let end = *ends.borrow_and_update();
            let Some(end) = end.filter(|&end| end > Instant::now()) else { return };
            let _ = timeout_at(end, ends.changed()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_ends_when_it_is_lifted_and_else_by_itself() {
    let (hold, began) = (Hold::default(), Instant::now());
    hold.set(Duration::MAX);
    hold.begun().await;
    hold.ended().await;
    assert_eq!(began.elapsed(), LONGEST);

    hold.set(LONGEST);
    let lift = async {
        tokio::time::sleep(LONGEST / 2).await;
        hold.set(Duration::ZERO);
    };
    tokio::join!(hold.ended(), lift);
    assert_eq!(began.elapsed(), LONGEST * 3 / 2);
}

//! The stages of an instance's life, and who is told of them.

use std::convert::Infallible;
use std::sync::Arc;

use millbeck_core::catch_panic;

use crate::instance::Instance;
use crate::round::Role;

pub(crate) type StateListener = Arc<dyn Fn(State, State) + Send + Sync>;

/// What an instance is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// It has yet to look for its group.
    #[default]
    Created,
    /// It is a [`Shadow`](crate::Shadow), or has gone live and is not yet in the group.
    Shadowing,
    /// It is joining the group, or waiting for tasks that it is to get. Those that it has run on.
    Rebalancing,
    /// It has all its tasks, and some store is loading. The other tasks run.
    Restoring,
    /// All its tasks are running. It may have none.
    Running,
    /// It is committing, saving its stores and handing its tasks over.
    Closing,
    /// It has closed as it was asked to.
    Closed,
    /// It has stopped, with an error.
    Failed,
}

/// Only the coordinator calls this, so the listener hears of the changes in their order.
pub(crate) fn enter(instance: &Instance, new: State) {
    let old = *instance.state.borrow();
    if old == new {
        return;
    }
    instance.state.send_replace(new);
    tracing::info!("the state went from {old:?} to {new:?}");
    let Some(listener) = &instance.config.state_listener else { return };
    let tell = || {
        listener(old, new);
        Ok(())
    };
    if let Err(cause) = catch_panic(tell) {
        tracing::warn!("the state listener failed: {cause:#}");
    }
}

/// Keeps the state in step with the duties and the tasks.
pub(crate) async fn track(instance: &Instance) -> Infallible {
    let (mut duties, mut live) = (instance.duties.subscribe(), instance.registry.changes());
    let (mut globals, mut closing) =
        (instance.globals_loaded.subscribe(), instance.closing.subscribe());
    loop {
        let (now, running) = (duties.borrow().clone(), instance.registry.live(Role::Active));
        let state = if instance.is_closing() {
            State::Closing
        } else if now.shadow {
            State::Shadowing
        } else if !now.planned || !now.coming.is_empty() {
            State::Rebalancing
        } else if *globals.borrow() && now.active.iter().all(|task| running.contains(task)) {
            State::Running
        } else {
            State::Restoring
        };
        // New tasks can be ready before this has run, and the listener should not depend on that race.
        let was_waiting = *instance.state.borrow() == State::Rebalancing;
        if was_waiting && state == State::Running && !running.is_empty() {
            enter(instance, State::Restoring);
        }
        enter(instance, state);
        tokio::select! {
            _ = duties.changed() => {}
            _ = live.changed() => {}
            _ = globals.changed() => {}
            _ = closing.changed() => {}
        }
    }
}

//! Takes up a task's *floors* when it starts, and commits them until its own clocks have passed them. A floor is the
//! time that some of the task's keys had reached in their old task, before a rescale: see `crate::floors`.

use millbeck_stores::View;

use crate::floors::{Floor, Floors, Subject};
use crate::memos::Remembered;
use crate::memos::names::{Kind, STREAM_TIME, short_name};
use crate::punctuation::{Clock, TimerStore};
use crate::task::Task;

impl Task {
    /// Finds the clock of each committed floor. It must run after the processors' `init`, which adds their clocks.
    pub(in crate::task) fn resume_floors(&mut self) {
        let (graph, env) = (&self.graph, &mut self.env);
        let mut found = Vec::from_iter(env.memos.all_found().iter().filter_map(Floor::parse));
        if found.is_empty() {
            return;
        }
        found.retain(|floor| !env.is_misdated(floor.time()));
        // Each input has a copy of every memo.
        found.sort_by_cached_key(Floor::memo);
        found.dedup();
        let clocks = env.time.clocks.iter().enumerate();
        let clocks = clocks.map(|(index, it)| (Subject::Operator(index), it.name.to_string()));
        let stores = graph.stores.iter().filter(|it| it.layout.retention().is_some());
        let stores =
            stores.map(|it| (Subject::Store(it.id), short_name(Kind::StoreTime, &it.name)));
        let mut floors = Vec::new();
        for (subject, memo) in
            clocks.chain(stores).chain([(Subject::StreamTime, STREAM_TIME.into())])
        {
            let own = found.iter().filter(|floor| floor.is_under(&memo));
            floors.extend(own.map(|floor| (subject, floor.clone())));
        }
        // Behind a buffer or an async call, timers wait for the records there, and did so in their old tasks too.
        let fires_at_once = |it: &&TimerStore| {
            it.clock == Clock::Stream
                && graph.nodes[it.node].stage == 0
                && !env.time.behind_buffers.contains(&it.node)
        };
        let timers = env.timetable.timer_stores.iter().filter(fires_at_once);
        let timers = timers.map(|it| (graph.stores[it.store].id, it.store)).collect();
        env.tools.floors = Floors::new(floors, timers);
    }

    /// Drops the floors that their clocks have reached, and gives the memos of the others.
    pub(super) fn report_floors(&mut self) -> Remembered {
        let (graph, env) = (&self.graph, &mut self.env);
        env.tools.floors = env.tools.floors.still_ahead(|subject| match subject {
            Subject::StreamTime => env.time.stream.time(),
            Subject::Operator(index) => env.time.clocks[index].clock.time(),
            Subject::Store(id) => {
                let index = graph.stores.iter().position(|store| store.id == id)?;
                Some(env.state.stores[index].time(View::Latest))
            }
        });
        self.floor_memos()
    }

    pub(super) fn floor_memos(&self) -> Remembered {
        self.env.tools.floors.iter().map(|(_, floor)| floor.memo()).collect()
    }
}

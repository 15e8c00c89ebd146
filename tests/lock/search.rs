//! Every state that three instances which want one task can reach, on the runtime's own [`Lock`].
//!
//! At any point and any number of times, an instance can withdraw its claim, let the task go, or be
//! evicted and go on without knowing it; a write can be given up on and land later; and the control
//! topic can be deleted. A crash is an instance that takes no step until it has been evicted, and
//! then starts afresh. Its old id leaves no trace then, so it stands for the new one too, and the
//! states are finite.

#[path = "../../runtime/src/group/lock.rs"]
mod lock;

use std::collections::VecDeque;

use indexmap::IndexSet;
use millbeck_core::TaskId;

use self::lock::{Lock, Step};

const INSTANCES: usize = 3;
const TASK: TaskId = TaskId::new(0, 0);

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Whole,
    /// Whoever has a report is taken for a member, and nobody else.
    NoMemberList,
    /// The list is the one from before the claim.
    EarlyMemberList,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
enum Standing {
    #[default]
    Outside,
    Member,
    Evicted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Instance {
    /// Its place in [`Search::locks`].
    lock: u8,
    standing: Standing,
    /// It has yet to notice that the control topic is a new one, so its reports are void.
    outdated: bool,
    /// Whether its latest report in the control topic names the task.
    report: Option<bool>,
    /// As a set of bits.
    early_list: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    instances: [Instance; INSTANCES],
    /// A write that was given up on. A later one of its member outranks it, and so removes it here.
    in_flight: Option<(u8, bool)>,
}

impl World {
    fn members(&self) -> impl Iterator<Item = usize> {
        (0..INSTANCES).filter(|&id| self.instances[id].standing == Standing::Member)
    }

    fn write(&mut self, id: usize, names_task: bool) {
        self.in_flight.take_if(|(late, _)| usize::from(*late) == id);
        self.instances[id].report = Some(names_task);
    }
}

struct Search {
    protocol: Protocol,
    /// Each state of a lock once, so that a world is a few bytes. The first are the fresh ones.
    locks: IndexSet<Lock<usize>, foldhash::fast::FixedState>,
}

impl Search {
    fn lock(&self, world: &World, id: usize) -> &Lock<usize> {
        &self.locks[usize::from(world.instances[id].lock)]
    }

    fn change(
        &mut self,
        mut world: World,
        id: usize,
        change: impl FnOnce(&mut Lock<usize>),
    ) -> World {
        let mut lock = self.lock(&world, id).clone();
        change(&mut lock);
        world.instances[id].early_list *= u8::from(lock.step().is_some());
        world.instances[id].lock = self.locks.insert_full(lock).0.try_into().unwrap();
        world
    }

    /// Those whose commits of the task the broker would accept.
    fn owners(&self, world: &World) -> Vec<usize> {
        world.members().filter(|&id| self.lock(world, id).held().contains(&TASK)).collect()
    }

    fn successors(&mut self, world: World, next: &mut Vec<World>) {
        let with = |change: &dyn Fn(&mut World)| {
            let mut world = world;
            change(&mut world);
            world
        };
        let deleted = world.instances.map(|it| Instance { report: None, outdated: true, ..it });
        next.push(World { instances: deleted, in_flight: None });
        next.extend(world.in_flight.map(|(id, late)| with(&|it| it.write(id.into(), late))));
        for (id, Instance { standing, outdated, .. }) in world.instances.into_iter().enumerate() {
            next.push(match standing {
                Standing::Outside => with(&|it| it.instances[id].standing = Standing::Member),
                Standing::Member => with(&|it| it.instances[id].standing = Standing::Evicted),
                Standing::Evicted => self.start_afresh(world, id),
            });
            if standing == Standing::Outside {
                continue;
            }
            // An error ends the claim, and the board is opened again.
            let failed = self.change(world, id, Lock::withdraw);
            next.push(failed);
            let mut reopened = failed;
            reopened.instances[id].outdated = false;
            next.push(reopened);
            next.push(self.change(world, id, |lock| lock.keep(|_| false)));
            next.push(self.advance(world, id));

            let names_task = self.lock(&world, id).named().contains(&TASK);
            let written = if outdated { world } else { with(&|it| it.write(id, names_task)) };
            next.push(self.change(written, id, Lock::written));
            if !outdated && world.in_flight.is_none() {
                next.push(World { in_flight: Some((id as u8, names_task)), ..failed });
            }
        }
    }

    fn start_afresh(&mut self, mut world: World, id: usize) -> World {
        world.instances[id] = Instance { lock: id as u8, ..Instance::default() };
        world.in_flight.take_if(|(late, _)| usize::from(*late) == id);
        for other in 0..INSTANCES {
            world.instances[other].early_list &= !(1 << id);
            if let Some(Step::List(mut holdings)) = self.lock(&world, other).step().cloned() {
                holdings.remove(&id);
                world = self.change(world, other, |lock| {
                    lock.claim([TASK].into());
                    lock.written();
                    lock.read(holdings);
                });
            }
        }
        world
    }

    /// The instance's next step, if that is not a write.
    fn advance(&mut self, mut world: World, id: usize) -> World {
        let (lock, instance) = (self.lock(&world, id), world.instances[id]);
        match lock.step() {
            None if lock.held().is_empty() => {
                if self.protocol == Protocol::EarlyMemberList {
                    world.instances[id].early_list = world.members().map(|it| 1 << it).sum();
                }
                self.change(world, id, |lock| lock.claim([TASK].into()))
            }
            Some(Step::Read) if !instance.outdated => {
                let reports = world.instances.iter().enumerate().filter_map(|(id, it)| {
                    Some((id, it.report?.then_some(TASK).into_iter().collect()))
                });
                self.change(world, id, |lock| lock.read(reports.collect()))
            }
            Some(Step::List(holdings)) => {
                let members: Vec<usize> = match self.protocol {
                    Protocol::Whole => world.members().collect(),
                    Protocol::NoMemberList => holdings.keys().copied().collect(),
                    Protocol::EarlyMemberList => {
                        (0..INSTANCES).filter(|it| instance.early_list & (1 << it) > 0).collect()
                    }
                };
                self.change(world, id, |lock| lock.listed(&members))
            }
            _ => world,
        }
    }
}

/// The number of states, and of those with an owner; or the nearest state with two.
fn search(protocol: Protocol) -> Result<(usize, usize), World> {
    let mut search = Search { protocol, locks: (0..INSTANCES).map(Lock::new).collect() };
    let instances = std::array::from_fn(|id| Instance { lock: id as u8, ..Instance::default() });
    let mut queue = VecDeque::from([World { instances, in_flight: None }]);
    let (mut seen, mut owned, mut next) =
        (foldhash::HashSet::from_iter(queue.clone()), 0, Vec::new());
    while let Some(world) = queue.pop_front() {
        match search.owners(&world).len() {
            owners @ 0..=1 => owned += owners,
            _ => return Err(world),
        }
        search.successors(world, &mut next);
        queue.extend(next.drain(..).filter(|world| seen.insert(*world)));
    }
    Ok((seen.len(), owned))
}

#[test]
fn no_interleaving_gives_a_task_two_owners() {
    let (states, owned) = search(Protocol::Whole).unwrap();
    println!("{states} states, of which {owned} have an owner");
    assert!(owned > 0);
}

#[test]
fn without_the_member_list_the_search_finds_two_owners() {
    for protocol in [Protocol::NoMemberList, Protocol::EarlyMemberList] {
        println!("two owners in {:?}", search(protocol).unwrap_err());
    }
}

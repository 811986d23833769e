//! Keeps the number of an association's classes small when each of its jobs asks for a different memory or time.
//!
//! A *family* is the waiting jobs that differ only in their *size*: their memory and time limit. A round sees only the
//! family's [`SIZES_SEEN`] oldest sizes, its least memory and its shortest time. So the oldest jobs keep their rights,
//! and if any job fits the free memory, so does one that is seen. The others are *deferred*, even one that could backfill.
//! Which those are follows from the waiting jobs alone, so it is not stored. They count as held while every job of their
//! family that is seen is held.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Account, Demand, JobClass, QueuePosition, Subclass};

pub const SIZES_SEEN: usize = 32;

/// A demand without its memory, and a subclass without its time limit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family(Demand, Subclass);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Size {
    memory: u64,
    time_limit: Option<Duration>,
}

impl Size {
    fn shortest_first(self) -> (Duration, Self) {
        (self.time_limit.unwrap_or(Duration::MAX), self)
    }
}

impl Family {
    fn of(demand: &Demand, subclass: Subclass) -> (Self, Size) {
        let mut demand = demand.clone();
        let size = Size { memory: std::mem::take(&mut demand.shape.memory), time_limit: subclass.time_limit };
        (Self(demand, Subclass { time_limit: None, ..subclass }), size)
    }

    fn with(&self, size: Size) -> (Demand, Subclass) {
        let mut demand = self.0.clone();
        demand.shape.memory = size.memory;
        (demand, Subclass { time_limit: size.time_limit, ..self.1 })
    }

    pub fn includes(&self, demand: &Demand) -> bool {
        let outline = |demand: &Demand| (demand.tier, demand.count, demand.shape.gpus, demand.shape.cores);
        outline(demand) == outline(&self.0) && Self::of(demand, self.1).0 == *self
    }
}

/// The deferred jobs of one family. It is never empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deferred {
    pub all: BTreeSet<QueuePosition>,
    by_size: BTreeMap<Size, BTreeSet<QueuePosition>>,
    /// Each size, by its first job.
    by_age: BTreeSet<(QueuePosition, Size)>,
    by_time: BTreeSet<(Duration, Size)>,
}

impl Deferred {
    fn edit(&mut self, size: Size, change: impl FnOnce(&mut BTreeSet<QueuePosition>, &mut BTreeSet<QueuePosition>)) {
        let positions = self.by_size.entry(size).or_default();
        positions.first().inspect(|&&first| _ = self.by_age.remove(&(first, size)));
        change(positions, &mut self.all);
        match positions.first() {
            Some(&first) => _ = (self.by_age.insert((first, size)), self.by_time.insert(size.shortest_first())),
            None => _ = (self.by_size.remove(&size), self.by_time.remove(&size.shortest_first())),
        }
    }
}

impl Account {
    /// Adds a waiting job as queued, or removes one.
    pub(crate) fn set_waiting(
        &mut self,
        demand: &Demand,
        subclass: Subclass,
        position: QueuePosition,
        is_member: bool,
    ) {
        let sizes: usize = self.classes.values().map(|class| class.held.sizes() + class.queued.sizes()).sum();
        if sizes < SIZES_SEEN {
            return self.edit_class(demand, |class| class.set(subclass, position, is_member));
        }
        let (family, size) = Family::of(demand, subclass);
        let is_held = self.deferred.contains_key(&family) && self.is_all_held(&family);
        match self.deferred.get_mut(&family).filter(|deferred| deferred.by_size.contains_key(&size)) {
            Some(deferred) => deferred.edit(size, |own, all| {
                [own, all].into_iter().for_each(|set| super::set_member(set, position, is_member));
            }),
            None => self.edit_class(demand, |class| class.set(subclass, position, is_member)),
        }
        self.choose_seen(family, is_held);
    }

    fn edit_class<T>(&mut self, demand: &Demand, change: impl FnOnce(&mut JobClass) -> T) -> T {
        let class = self.classes.entry(demand.clone()).or_default();
        let result = change(class);
        if class.held.is_empty() && class.queued.is_empty() {
            self.classes.remove(demand);
        }
        result
    }

    /// The first held and the first queued job of each of the family's sizes that are seen, and whether it is held.
    fn seen<'a>(&'a self, family: &'a Family) -> impl Iterator<Item = (QueuePosition, Size, bool)> {
        let classes = self.classes.iter().filter(|(demand, _)| family.includes(demand));
        let halves = classes.flat_map(|(demand, class)| [(demand, &class.held, true), (demand, &class.queued, false)]);
        halves.flat_map(move |(demand, jobs, is_held)| {
            let own = jobs.heads().filter(move |&(subclass, _)| Subclass { time_limit: None, ..subclass } == family.1);
            let memory = demand.shape.memory;
            own.map(move |(Subclass { time_limit, .. }, first)| (first, Size { memory, time_limit }, is_held))
        })
    }

    fn is_all_held(&self, family: &Family) -> bool {
        self.seen(family).all(|(.., is_held)| is_held)
    }

    /// Moves sizes between the classes and the deferred jobs, until the right ones are seen.
    fn choose_seen(&mut self, family: Family, is_held: bool) {
        let mut oldest: Vec<_> = self.seen(&family).map(|(first, size, _)| (first, size)).collect();
        if oldest.len() <= SIZES_SEEN && !self.deferred.contains_key(&family) {
            return;
        }
        let seen: BTreeSet<Size> = oldest.iter().map(|&(_, size)| size).collect();
        let mut deferred = self.deferred.remove(&family).unwrap_or_default();
        oldest.extend(deferred.by_age.iter().take(SIZES_SEEN));
        oldest.sort_unstable();
        let mut wanted = BTreeSet::new();
        oldest.into_iter().for_each(|(_, size)| wanted.extend((wanted.len() < SIZES_SEEN).then_some(size)));
        wanted.extend(seen.iter().chain(deferred.by_size.keys().next()).min());
        let times = seen.iter().map(|size| size.shortest_first()).chain(deferred.by_time.first().copied());
        wanted.extend(times.min().map(|(_, size)| size));
        for &size in seen.symmetric_difference(&wanted) {
            let (demand, subclass) = family.with(size);
            self.edit_class(&demand, |class| {
                deferred.edit(size, |own, all| {
                    if seen.contains(&size) {
                        own.extend(
                            [&mut class.held, &mut class.queued].into_iter().flat_map(|jobs| jobs.take(subclass)),
                        );
                        all.extend(&*own);
                    } else {
                        own.iter().for_each(|position| _ = all.remove(position));
                        if is_held { &mut class.held } else { &mut class.queued }.merge(subclass, std::mem::take(own));
                    }
                });
            });
        }
        self.deferred.extend((!deferred.all.is_empty()).then_some((family, deferred)));
    }

    /// For a deferred job, whether it counts as held.
    pub fn deferral(&self, demand: &Demand, subclass: Subclass, position: QueuePosition) -> Option<bool> {
        let (family, _) = (!self.deferred.is_empty()).then(|| Family::of(demand, subclass))?;
        self.deferred.get(&family)?.all.contains(&position).then(|| self.is_all_held(&family))
    }

    /// Each family's deferred jobs, and whether they count as held.
    pub fn deferred_jobs(&self) -> impl Iterator<Item = (&BTreeSet<QueuePosition>, bool)> {
        self.deferred.iter().map(|(family, deferred)| (&deferred.all, self.is_all_held(family)))
    }

    /// All the held jobs, or all the queued ones, in sets of like jobs.
    pub fn waiting(&self, is_held: bool) -> impl Iterator<Item = &BTreeSet<QueuePosition>> {
        let seen =
            self.classes.values().flat_map(move |class| if is_held { &class.held } else { &class.queued }.subclasses());
        seen.chain(self.deferred_jobs().filter(move |&(_, held)| held == is_held).map(|(jobs, _)| jobs))
    }
}

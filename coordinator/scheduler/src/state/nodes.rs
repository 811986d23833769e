//! All nodes, indexed by GPU model and room, so that finding a node does not visit the others.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::sync::Arc;

use neap_policy::GpuSharing;
use neap_spec::amount::Amount;
use neap_spec::capability::Capabilities;
use neap_spec::hardware::{Gpu, GpuType, Hardware};
use neap_spec::ids::NodeName;
use neap_spec::job::{NodeSize, Shape};
use neap_spec::labels::satisfies;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::{Demand, GpuSet, Node, ReclaimLevel, Resources, Sign, set_member};

/// A node's index, in order of registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(usize);

/// A node's free GPUs and cores, and its id.
type RoomKey = (u32, u64, NodeId);

/// An owned [`GpuType`].
type OwnedGpuType = (String, Option<u64>, Option<(String, Amount)>);

/// The types of some GPUs, sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct GpuTypes(Vec<OwnedGpuType>);

impl GpuTypes {
    fn iter(&self) -> impl ExactSizeIterator<Item = GpuType<'_>> {
        self.0.iter().map(|(model, memory, instance)| GpuType {
            model,
            memory: *memory,
            instance: instance.as_ref().map(|(profile, size)| (&**profile, *size)),
        })
    }
}

/// The hardware and labels of a node. Nodes of one type are interchangeable when empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeType {
    gpus: GpuTypes,
    pub cores: u32,
    pub memory: u64,
    pub labels: Vec<String>,
    capabilities: Capabilities,
}

impl NodeType {
    pub fn of(node: &Node) -> Self {
        let owned = |gpu: &Gpu| {
            (gpu.model.clone(), gpu.memory, gpu.instance.clone().map(|instance| (instance.profile, instance.size)))
        };
        let mut gpus = GpuTypes(node.offered_gpus().map(owned).collect());
        gpus.0.sort();
        let Hardware { cores, memory, capabilities, .. } = node.hardware;
        Self { gpus, cores, memory, labels: node.hardware.labels.clone(), capabilities }
    }

    pub fn gpus(&self) -> impl ExactSizeIterator<Item = GpuType<'_>> {
        self.gpus.iter()
    }

    pub fn whole_gpus(&self) -> impl Iterator<Item = GpuType<'_>> {
        self.gpus().filter(|gpu| gpu.instance.is_none())
    }

    /// How many GPUs, instances or shares the node has for this shape.
    pub fn gpus_for(&self, shape: &Shape) -> usize {
        let suiting = self.gpus().filter(|&gpu| shape.accepts_gpu(gpu));
        suiting.map(|gpu| (Amount::WHOLE / shape.units_on(gpu)) as usize).sum()
    }

    pub fn size(&self) -> NodeSize {
        NodeSize { gpus: self.whole_gpus().count() as u64, cores: self.cores.into(), memory: self.memory }
    }

    pub fn capacity(&self, shape: &Shape) -> u64 {
        if shape.exclusive && !shape.accepts_whole(self.size(), self.whole_gpus()) {
            return 0;
        }
        let room = Resources::new(GpuSet::default(), self.cores.into(), self.memory);
        if self.has_labels_for(shape) && self.capabilities.contains(shape.capabilities) {
            room.capacity(shape, self.gpus_for(shape) as u64)
        } else {
            0
        }
    }

    pub fn has_labels_for(&self, shape: &Shape) -> bool {
        satisfies(&self.labels, &shape.constraint)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nodes {
    nodes: Vec<Arc<Node>>,
    by_name: BTreeMap<NodeName, NodeId>,
    /// How many registered nodes there are of each type, including silent and drained ones.
    node_types: BTreeMap<NodeType, u64>,
    /// For each distinct set of GPU types, the room of its nodes at every [`ReclaimLevel`].
    rooms: BTreeMap<GpuTypes, [BTreeSet<RoomKey>; 5]>,
    /// Each node's key in `rooms`.
    index_keys: Vec<GpuTypes>,
    /// The nodes on which some task has a share. `rooms` counts only whole GPUs.
    with_shares: BTreeSet<NodeId>,
}

impl Index<NodeId> for Nodes {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl Nodes {
    pub fn find(&self, name: &NodeName) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    /// The registered nodes, in order of name.
    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.by_name.values().copied().filter(|&id| !self[id].removed)
    }

    /// Every node in order of id, including removed ones.
    pub fn all(&self) -> &[Arc<Node>] {
        &self.nodes
    }

    pub fn node_types(&self) -> &BTreeMap<NodeType, u64> {
        &self.node_types
    }

    /// [`Self::node_types`], counting only the nodes whose names the shape accepts.
    pub fn node_types_for(&self, shape: &Shape) -> Cow<'_, BTreeMap<NodeType, u64>> {
        let Some(lists) = &shape.node_lists else { return Cow::Borrowed(&self.node_types) };
        let (mut counts, names, sign) = match lists.is_complete {
            true => (BTreeMap::new(), &lists.required, Sign::Add),
            false => (self.node_types.clone(), &lists.excluded, Sign::Remove),
        };
        for node in names.iter().filter_map(|name| self.registered(name)) {
            sign.apply_at(&mut counts, &NodeType::of(&self[node]), 1);
        }
        Cow::Owned(counts)
    }

    pub fn registered(&self, name: &NodeName) -> Option<NodeId> {
        self.find(name).filter(|&id| !self[id].removed)
    }

    /// Whether the test passes for each of [`Shape::required_among_others`].
    pub fn all_required(&self, shape: &Shape, mut test: impl FnMut(NodeId) -> bool) -> bool {
        shape.required_among_others().all(|name| self.find(name).is_some_and(&mut test))
    }

    /// The nodes with room for one task, fullest first. For a share, those with room beside other shares come before all.
    pub fn fitting<'a>(&'a self, shape: &'a Shape, level: ReclaimLevel) -> impl Iterator<Item = NodeId> + 'a {
        let suits = |gpus: &GpuTypes| shape.gpus == 0 || gpus.iter().any(|gpu| shape.accepts_gpu(gpu));
        let large_enough = move |rooms: &'a BTreeSet<RoomKey>| {
            let most_gpus = rooms.last().map_or(0, |&(gpus, ..)| gpus);
            let with_cores = move |gpus| rooms.range((gpus, shape.cores.into(), NodeId(0))..(gpus + 1, 0, NodeId(0)));
            (shape.gpus..=most_gpus).flat_map(with_cores).peekable()
        };
        let groups = self.rooms.iter().filter(|(gpus, _)| suits(gpus));
        let mut groups: Vec<_> = groups.map(|(_, rooms)| large_enough(&rooms[level as usize])).collect();
        let merged = std::iter::from_fn(move || {
            let heads = groups.iter_mut().filter_map(|group| Some((**group.peek()?, group)));
            heads.min_by_key(|&(key, _)| key)?.1.next()
        });
        let shared = Some(&self.with_shares).filter(|_| shape.gpu_memory().is_some());
        let fits_beside = move |id: &NodeId| {
            let beside = || Resources { gpus: GpuSet::default(), ..self[*id].room(level) };
            shared.is_some_and(|nodes| nodes.contains(id)) && self[*id].capacity(shape, beside()) > 0
        };
        let others = merged.map(|&(.., id)| id).filter(move |id| self[*id].fits(shape, level) && !fits_beside(id));
        shared.into_iter().flatten().copied().filter(fits_beside).chain(others)
    }

    /// The fewest registered nodes that could take the demand if they were empty.
    pub fn fewest_hosts(&self, demand: &Demand) -> Option<u64> {
        let capacity = |node_type: &NodeType| node_type.capacity(&demand.shape).min(demand.most_per_node());
        let mut node_types: Vec<_> =
            self.node_types.iter().map(|(node_type, &nodes)| (capacity(node_type), nodes)).collect();
        node_types.sort();
        let (mut hosts, mut left) = (0, u64::from(demand.count));
        for &(capacity, nodes) in node_types.iter().rev().filter(|(capacity, _)| *capacity > 0) {
            let used = left.div_ceil(capacity).min(nodes);
            hosts += used;
            left = left.saturating_sub(used * capacity);
        }
        (left == 0).then_some(hosts)
    }

    pub(super) fn set_sharing(&mut self, rule: GpuSharing) {
        self.nodes.iter_mut().for_each(|node| Arc::make_mut(node).sharers.rule = rule);
    }

    pub(super) fn register(&mut self, name: &NodeName, hardware: &Hardware, rule: GpuSharing) -> NodeId {
        let id = NodeId(self.nodes.len());
        let mut node = Node::new(name.clone(), hardware.clone());
        node.sharers.rule = rule;
        self.nodes.push(node.into());
        self.index_keys.push(GpuTypes::default());
        self.by_name.insert(name.clone(), id);
        self.account_for(id, Sign::Add);
        id
    }

    /// Makes a change that may alter a node's hardware. Returns whether it altered the node's type or registration.
    pub(super) fn rebuild(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) -> bool {
        let before = (NodeType::of(&self[id]), self[id].removed);
        self.account_for(id, Sign::Remove);
        change(Arc::make_mut(&mut self.nodes[id.0]));
        self.account_for(id, Sign::Add);
        before != (NodeType::of(&self[id]), self[id].removed)
    }

    /// Makes a change that alters only how much of a node is available.
    pub(super) fn edit(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let before = self.room_keys(id);
        change(Arc::make_mut(&mut self.nodes[id.0]));
        let after = self.room_keys(id);
        set_member(&mut self.with_shares, id, !self.nodes[id.0].sharers.by_task.is_empty());
        let rooms = self.rooms.get_mut(&self.index_keys[id.0]).expect("every node is indexed");
        for (level, room) in rooms.iter_mut().enumerate().filter(|&(level, _)| before[level] != after[level]) {
            room.remove(&before[level]);
            room.insert(after[level]);
        }
    }

    fn account_for(&mut self, id: NodeId, sign: Sign) {
        let node_type = NodeType::of(&self[id]);
        set_member(&mut self.with_shares, id, !self.nodes[id.0].sharers.by_task.is_empty());
        let registered = (!self[id].removed).into();
        sign.apply_at(&mut self.node_types, &node_type, registered);
        let mut group = node_type.gpus;
        group.0.dedup();
        let keys = self.room_keys(id);
        let rooms = self.rooms.entry(group.clone()).or_default();
        for (room, key) in rooms.iter_mut().zip(keys) {
            set_member(room, key, sign == Sign::Add);
        }
        if rooms[0].is_empty() {
            self.rooms.remove(&group);
        }
        self.index_keys[id.0] = group;
    }

    fn room_keys(&self, id: NodeId) -> [RoomKey; 5] {
        ReclaimLevel::ALL.map(|level| self[id].room(level)).map(|room| (room.gpus.count(), room.cores, id))
    }

    /// Builds the indexes from nothing.
    pub fn with_indexes(mut nodes: Vec<Arc<Node>>) -> Self {
        nodes.iter_mut().map(Arc::make_mut).for_each(Node::recount_gpus);
        let by_name = nodes.iter().enumerate().map(|(id, node)| (node.name.clone(), NodeId(id))).collect();
        let mut fresh = Self { index_keys: vec![GpuTypes::default(); nodes.len()], nodes, by_name, ..Self::default() };
        (0..fresh.nodes.len()).for_each(|id| fresh.account_for(NodeId(id), Sign::Add));
        fresh
    }

    pub(super) fn set_histories(&mut self, histories: Vec<Vec<(Time, Resources)>>) {
        self.nodes.iter_mut().zip(histories).for_each(|(node, history)| Arc::make_mut(node).history = history);
    }
}

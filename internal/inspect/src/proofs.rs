//! Finds the hangs that the tasks' awaits and holds prove.
//!
//! The graph has an edge from each task to each resource that it waits for, and from a resource to each task that has it.

use crate::model::{Detail, OpenAwait, TaskInfo, TaskPhase};
use foldhash::{HashMap, HashSet};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::graphmap::DiGraphMap;
use pollcatch_analysis::waits::{AwaitKind, Place};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hang {
    /// A cycle of tasks that nothing outside it can release.
    Deadlock,
    /// A future that has been given a lock, or is queued for one, and is no longer polled.
    Unpolled,
    /// A cycle of tasks, of which one has a way out, such as a timeout.
    Cycle,
    /// Tasks wait for something whose holder waits for something else.
    Held,
    /// A parked task for which no waker is left.
    Unwakeable,
}

impl Hang {
    /// Its name in JSON. A cycle with a way out is no deadlock.
    pub fn key(self) -> &'static str {
        ["deadlock", "unpolled", "held", "held", "unwakeable"][self as usize]
    }
}

/// A task's part in a hang. Each field is an index: of the task, then in that task's awaits and holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub task: usize,
    pub wait: Option<usize>,
    pub hold: Option<usize>,
    /// The task that has what it waits for.
    pub next: Option<usize>,
}

impl Link {
    /// For a future that is not polled, it is the place of the function which keeps that future.
    pub fn place(&self, tasks: &[TaskInfo]) -> Place {
        let task = &tasks[self.task];
        let Some(site) = self.wait.map(|wait| &task.awaits[wait].site) else {
            return Place { function: task.function.to_string(), ..Place::default() };
        };
        site.unpolled_in.as_ref().map_or(&site.place, |(_, place)| place).clone()
    }
}

#[derive(Clone, Debug)]
pub struct Proof {
    pub hang: Hang,
    pub at_fault: Vec<Link>,
    /// The tasks that only wait behind those.
    pub behind: Vec<Link>,
    /// The threads that are blocked on a lock which a task at fault has.
    pub threads: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Vertex {
    Task(usize),
    Resource(u64),
}

struct WaitGraph<'a> {
    tasks: &'a [TaskInfo],
    /// The tasks come first, so a task's index is that of its node. A resource's node has its address.
    graph: DiGraph<u64, ()>,
    resources: HashMap<u64, NodeIndex>,
    /// For each task, whether it is already in a proof.
    is_explained: Vec<bool>,
}

fn is_blocked(wait: &OpenAwait) -> bool {
    wait.is_polled() && wait.resource != 0 && wait.site.kind != AwaitKind::Io && !wait.is_granted()
}

impl<'a> WaitGraph<'a> {
    fn new(tasks: &'a [TaskInfo]) -> WaitGraph<'a> {
        let (mut graph, mut resources) = (DiGraph::with_capacity(tasks.len(), 0), HashMap::default());
        for _ in tasks {
            graph.add_node(0);
        }
        // A node's neighbours come in the reverse of this order.
        let from_last = || tasks.iter().enumerate().rev();
        for (index, task) in from_last().filter(|(_, task)| task.state == TaskPhase::Parked) {
            let wanted = task.awaits.iter().filter(|wait| is_blocked(wait)).map(|wait| wait.resource);
            for resource in BTreeSet::from_iter(wanted) {
                let node = *resources.entry(resource).or_insert_with(|| graph.add_node(resource));
                graph.add_edge(NodeIndex::new(index), node, ());
            }
        }
        for (index, task) in from_last() {
            let held = task.holds.iter().filter(|hold| hold.is_certain).map(|hold| hold.resource);
            let given = task.awaits.iter().filter(|wait| wait.is_granted()).map(|wait| wait.resource);
            let nodes = held.chain(given).chain([task.address]).filter_map(|resource| resources.get(&resource));
            for &node in BTreeSet::from_iter(nodes) {
                graph.add_edge(node, NodeIndex::new(index), ());
            }
        }
        WaitGraph { tasks, graph, resources, is_explained: vec![false; tasks.len()] }
    }

    /// The resource's holders are `Outgoing`, and its waiters are `Incoming`.
    fn tasks_at(&self, resource: u64, direction: petgraph::Direction) -> impl Iterator<Item = usize> {
        let node = self.resources.get(&resource).into_iter();
        node.flat_map(move |&node| self.graph.neighbors_directed(node, direction)).map(NodeIndex::index)
    }

    /// The task's resources that some task waits for.
    fn wanted_of(&self, task: usize) -> impl Iterator<Item = u64> {
        self.graph.neighbors_directed(NodeIndex::new(task), Incoming).map(|node| self.graph[node])
    }

    /// The tasks that have what some task waits for. No other can be in a cycle.
    fn awaited_tasks(&self) -> impl Iterator<Item = usize> {
        (0..self.tasks.len()).filter(|&task| self.wanted_of(task).next().is_some())
    }

    /// Whether only the resource's known holders can end this wait.
    fn is_closed(&self, task: usize, wait: &OpenAwait) -> bool {
        let mut holders = self.tasks_at(wait.resource, Outgoing).peekable();
        // A task that has dropped its own sender looks just like one that has forgotten to.
        let is_doubtful = |holder: usize| holder == task && matches!(wait.detail, Detail::Senders { .. });
        is_blocked(wait)
            && holders.peek().is_some()
            && !(wait.site.kind == AwaitKind::Message && holders.any(is_doubtful))
    }

    /// The awaited tasks that nothing can release: every await of each is closed, and every holder is one of them.
    fn trapped(&self) -> HashSet<usize> {
        let is_trapped = |index: usize| {
            let task = &self.tasks[index];
            let mut polled = task.awaits.iter().filter(|wait| wait.is_polled()).peekable();
            task.state == TaskPhase::Parked
                && !task.has_unknown_branch
                && polled.peek().is_some()
                && polled.all(|wait| self.is_closed(index, wait))
        };
        let (mut trapped, free): (HashSet<usize>, HashSet<usize>) =
            self.awaited_tasks().partition(|&index| is_trapped(index));
        let (mut queue, mut seen) = (Vec::from_iter(free), HashSet::default());
        while let Some(holder) = queue.pop() {
            for resource in self.wanted_of(holder).filter(|&resource| seen.insert(resource)) {
                queue.extend(self.tasks_at(resource, Incoming).filter(|waiter| trapped.remove(waiter)));
            }
        }
        trapped
    }

    /// The task's part, where `is_involved` says which resources are.
    fn link(&self, task: usize, is_involved: impl Fn(u64) -> bool) -> Link {
        let TaskInfo { awaits, holds, .. } = &self.tasks[task];
        let wait = awaits.iter().position(|wait| is_blocked(wait) && is_involved(wait.resource));
        let holders = || wait.into_iter().flat_map(|wait| self.tasks_at(awaits[wait].resource, Outgoing));
        let next = holders().find(|&holder| holder != task).or_else(|| holders().next());
        let polled = (0..awaits.len()).filter(|&index| awaits[index].is_polled());
        let wait = wait
            .or(polled
                .min_by_key(|&index| (!awaits[index].site.place.is_own, awaits[index].site.kind == AwaitKind::Timer)));
        Link { task, wait, hold: holds.iter().position(|hold| hold.is_certain && is_involved(hold.resource)), next }
    }

    fn explain<'l>(&mut self, links: impl IntoIterator<Item = &'l Link>) {
        for link in links {
            self.is_explained[link.task] = true;
        }
    }

    /// Adds every task that waits for one of those at fault, directly or not, and that is in no other proof.
    fn proof(&mut self, hang: Hang, at_fault: Vec<Link>) -> Proof {
        self.explain(&at_fault);
        let (mut queue, mut behind): (Vec<usize>, _) = (at_fault.iter().map(|link| link.task).collect(), Vec::new());
        let mut seen = HashSet::default();
        while let Some(holder) = queue.pop() {
            for resource in self.wanted_of(holder).filter(|&resource| seen.insert(resource)).collect::<Vec<_>>() {
                for waiter in self.tasks_at(resource, Incoming).collect::<Vec<_>>() {
                    let link = self.link(waiter, |other| other == resource);
                    // A channel with several senders is not held up by one of them.
                    let has_others = link.wait.is_some_and(|wait| {
                        matches!(self.tasks[waiter].awaits[wait].detail, Detail::Senders { count: 2.. })
                    });
                    if !has_others && !self.is_explained[waiter] {
                        self.is_explained[waiter] = true;
                        behind.push(link);
                        queue.push(waiter);
                    }
                }
            }
        }
        Proof { hang, at_fault, behind, threads: Vec::new() }
    }

    /// Each cycle of these tasks, as its links.
    fn cycles(&self, is_member: impl Fn(usize, u64) -> bool) -> Vec<Vec<Link>> {
        let mut graph = DiGraphMap::<Vertex, ()>::new();
        for task in self.awaited_tasks().filter(|&task| !self.is_explained[task]) {
            for resource in self.wanted_of(task) {
                graph.add_edge(Vertex::Resource(resource), Vertex::Task(task), ());
            }
            if self.tasks[task].state == TaskPhase::Parked {
                let waits = self.tasks[task].awaits.iter();
                for wait in waits.filter(|wait| is_blocked(wait) && is_member(task, wait.resource)) {
                    graph.add_edge(Vertex::Task(task), Vertex::Resource(wait.resource), ());
                }
            }
        }
        let mut cycles = Vec::new();
        for component in petgraph::algo::kosaraju_scc(&graph).into_iter().filter(|component| component.len() > 1) {
            let members: HashSet<Vertex> = component.iter().copied().collect();
            let link = |vertex: Vertex| match vertex {
                Vertex::Task(task) => Some(self.link(task, |resource| members.contains(&Vertex::Resource(resource)))),
                Vertex::Resource(_) => None,
            };
            let mut links: Vec<Link> = component.into_iter().filter_map(link).collect();
            links.sort_by_key(|link| self.tasks[link.task].id);
            cycles.push(links);
        }
        cycles.sort_by_key(|links| self.tasks[links[0].task].id);
        cycles
    }

    /// The holders that keep others waiting for a lock, a permit or room, and that wait for none of those themselves.
    fn holders(&self) -> Vec<Vec<Link>> {
        let mut by_resource: BTreeMap<u64, Vec<Link>> = BTreeMap::new();
        let is_contended = |wait: &&OpenAwait| is_blocked(wait) && wait.site.kind.is_contended();
        let waiters = self
            .tasks
            .iter()
            .enumerate()
            .filter(|(index, task)| task.state == TaskPhase::Parked && !self.is_explained[*index]);
        for wait in waiters.flat_map(|(_, task)| task.awaits.iter()).filter(is_contended) {
            by_resource.entry(wait.resource).or_insert_with(|| {
                let is_at_fault = |&holder: &usize| {
                    let TaskInfo { state, awaits, .. } = &self.tasks[holder];
                    // Workers that share a channel's receiver take turns to wait for work.
                    let waits_for_work = |its: &OpenAwait| {
                        its.site.kind == AwaitKind::Message
                            && its.site.place.function == wait.site.place.function
                            && wait.site.kind == AwaitKind::Lock
                    };
                    *state == TaskPhase::Parked
                        && !self.is_explained[holder]
                        && !awaits.iter().any(|its| is_contended(&its) || waits_for_work(its))
                };
                self.tasks_at(wait.resource, Outgoing)
                    .filter(is_at_fault)
                    .map(|holder| self.link(holder, |other| other == wait.resource))
                    .collect()
            });
        }
        by_resource.into_values().filter(|links| !links.is_empty()).collect()
    }
}

/// The hangs, the worst first. Each of `blocked_threads` is a thread's id, and the address that it may be blocked on.
pub(crate) fn find(tasks: &[TaskInfo], blocked_threads: &[(u32, u64)]) -> Vec<Proof> {
    let (mut graph, mut proofs) = (WaitGraph::new(tasks), Vec::new());
    let parked = || tasks.iter().enumerate().filter(|(_, task)| task.state == TaskPhase::Parked);

    // Those at one line are one finding.
    let mut unpolled: HashMap<_, Vec<Link>> = HashMap::default();
    for (task, info) in parked() {
        if let Some(wait) = info.awaits.iter().position(|wait| !wait.is_polled()) {
            unpolled.entry(Rc::as_ptr(&info.awaits[wait].site)).or_default().push(Link {
                task,
                wait: Some(wait),
                hold: None,
                next: None,
            });
            graph.is_explained[task] = true;
        }
    }
    let trapped = graph.trapped();
    let mut found: Vec<(Hang, Vec<Link>)> =
        graph.cycles(|task, _| trapped.contains(&task)).into_iter().map(|links| (Hang::Deadlock, links)).collect();
    graph.explain(found.iter().flat_map(|(_, links)| links));
    found.extend(unpolled.into_values().map(|links| (Hang::Unpolled, links)));
    // An actor and its client always wait for each other's messages, so a cycle with a way out must have a lock in it.
    let has_lock = |links: &Vec<Link>| {
        links.iter().any(|link| link.wait.is_some_and(|wait| tasks[link.task].awaits[wait].site.kind.is_contended()))
    };
    let is_sole = |task: usize, resource: u64| {
        tasks[task]
            .awaits
            .iter()
            .any(|wait| wait.resource == resource && !matches!(wait.detail, Detail::Senders { count: 2.. }))
    };
    // A pool whose other holders are free to go on is only busy.
    let is_whole = |links: &Vec<Link>| {
        let members: HashSet<usize> = links.iter().map(|link| link.task).collect();
        let resources: HashSet<u64> =
            links.iter().filter_map(|link| Some(tasks[link.task].awaits[link.wait?].resource)).collect();
        resources.into_iter().all(|resource| graph.tasks_at(resource, Outgoing).all(|holder| members.contains(&holder)))
    };
    let cycles: Vec<Vec<Link>> = graph.cycles(is_sole).into_iter().filter(has_lock).filter(is_whole).collect();
    graph.explain(cycles.iter().flatten());
    found.extend(cycles.into_iter().map(|links| (Hang::Cycle, links)));
    for (hang, links) in found {
        proofs.push(graph.proof(hang, links));
    }
    for links in graph.holders() {
        proofs.push(graph.proof(Hang::Held, links));
    }

    let mut unwakeable: BTreeMap<_, Vec<Link>> = BTreeMap::new();
    for (task, info) in parked() {
        for (hold, resource) in info.holds.iter().map(|hold| hold.resource).enumerate() {
            let threads: Vec<u32> =
                blocked_threads.iter().filter(|&&(_, address)| address == resource).map(|&(id, _)| id).collect();
            if !threads.is_empty() && info.holds[hold].is_certain {
                let link = Link { hold: Some(hold), ..graph.link(task, |_| false) };
                proofs.push(Proof { threads, ..graph.proof(Hang::Held, vec![link]) });
            }
        }
        if info.wakers == Some(0) && !graph.is_explained[task] {
            let place = info.awaits.first().map(|wait| &wait.site.place);
            unwakeable.entry((&info.function, place)).or_default().push(graph.link(task, |_| false));
        }
    }
    for links in unwakeable.into_values() {
        proofs.push(graph.proof(Hang::Unwakeable, links));
    }
    proofs.sort_by_key(|proof| (proof.hang, std::cmp::Reverse(proof.behind.len()), tasks[proof.at_fault[0].task].id));
    proofs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AwaitSite, Hold, HoldSite};

    /// It holds one lock and waits for others. 0 is no lock, or a timer.
    fn task(holds: u64, waits: &[u64]) -> TaskInfo {
        let wait = |&resource: &u64| {
            let kind = if resource == 0 { AwaitKind::Timer } else { AwaitKind::Lock };
            OpenAwait { site: AwaitSite { kind, ..AwaitSite::default() }.into(), resource, detail: Detail::None }
        };
        let site = HoldSite { kind: AwaitKind::Lock, what: "", variable: "guard".into(), guard: None }.into();
        let hold =
            Hold { site, resource: holds, is_certain: true, address: 0, amount: 1, out: None, may_be_moved: false };
        TaskInfo { awaits: waits.iter().map(wait).collect(), holds: [hold].into(), ..TaskInfo::default() }
    }

    fn found(tasks: &[TaskInfo]) -> Vec<(Hang, usize, usize)> {
        find(tasks, &[]).iter().map(|proof| (proof.hang, proof.at_fault.len(), proof.behind.len())).collect()
    }

    #[test]
    fn a_cycle_is_a_deadlock_unless_it_has_a_way_out() {
        assert_eq!(found(&[task(1, &[2]), task(2, &[1]), task(3, &[1]), task(0, &[3])]), [(Hang::Deadlock, 2, 2)]);
        assert_eq!(found(&[task(1, &[2, 0]), task(2, &[1])]), [(Hang::Cycle, 2, 0)]);
        assert_eq!(found(&[task(1, &[1])]), [(Hang::Deadlock, 1, 0)]);
    }

    /// With a search of the queue for each task in it, this would take hours.
    #[test]
    fn a_long_queue_is_counted_behind_its_deadlock() {
        let mut tasks = vec![task(0, &[1]); 200_000];
        tasks.push(task(1, &[1]));
        assert_eq!(found(&tasks), [(Hang::Deadlock, 1, 200_000)]);
    }

    #[test]
    fn the_holder_at_the_end_of_a_chain_is_at_fault() {
        assert_eq!(found(&[task(1, &[0]), task(2, &[1]), task(0, &[2])]), [(Hang::Held, 1, 2)]);
        assert_eq!(found(&[task(1, &[0]), task(0, &[9])]), []);
    }
}

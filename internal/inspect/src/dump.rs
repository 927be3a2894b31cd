//! Reads every task and thread, and keeps the findings that hold still.

use crate::inspected::{self, DumpSource, InspectedThread, Target, ThreadRegisters};
use crate::model::{TaskInfo, TaskPhase};
use crate::objects::{LoadedObject, Objects};
use crate::proofs::{self, Proof};
use crate::scan::{self, FoundVtable, LiveHeader};
use crate::tree::{Tree, TreeWalker};
use crate::types::Type;
use crate::unwind::StackUnwinder;
use crate::value::Value;
use crate::{holders, roots};
use foldhash::HashMap;
use pollcatch_analysis::frames;
use pollcatch_stacks::{Frame, Stack, symbols};
use pollcatch_tokio_abi::names;
use pollcatch_tokio_abi::types::{self as tokio, Role};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

/// A process is not stopped, so what was read of two tasks may never have been true at once. The tasks of a finding are
/// therefore read again this often and this far apart, and it stands only if none has moved.
const RECHECKS: u32 = 10;
const RECHECK_GAP: Duration = Duration::from_millis(100);
/// The most tasks of one finding that are read again, of those at fault and of those behind.
const MAX_RECHECKED: usize = 32;

const NO_TYPES: &str = "Some tasks' awaits cannot be read, because their program has no debug types. Add `debug = true` under \
                        [profile.release] in Cargo.toml. If the types are in another file, give that with --debug.";

#[derive(Debug)]
pub struct ThreadStack {
    pub id: u32,
    pub name: String,
    /// Empty for a thread that was on a CPU.
    pub stack: Stack,
    /// Whether it only waits for work, or for a future that is listed among the tasks.
    pub is_idle: bool,
}

#[derive(Debug)]
pub struct Dump {
    pub program: String,
    /// `block_on` futures first, and then by id.
    pub tasks: Vec<TaskInfo>,
    pub threads: Vec<ThreadStack>,
    pub proofs: Vec<Proof>,
    /// What each socket is connected to, by its resource.
    pub peers: HashMap<u64, String>,
    /// The monotonic clock, which a core file does not have.
    pub now_ns: Option<u64>,
    /// What could not be read.
    pub notes: BTreeSet<String>,
}

/// What all the tasks with one vtable have in common.
#[derive(Clone)]
struct Family<'a> {
    object: &'a LoadedObject,
    function: Rc<str>,
    cell: Option<Rc<Type>>,
    is_worker: bool,
    vtable: FoundVtable,
}

struct TaskReader<'a> {
    target: &'a Target,
    objects: &'a Objects,
    walker: TreeWalker,
    families: HashMap<u64, Family<'a>>,
    /// The futures in `block_on`, by address.
    roots: HashMap<u64, (Value<'a>, &'a LoadedObject)>,
    notes: BTreeSet<String>,
}

impl<'a> TaskReader<'a> {
    fn family(&mut self, address: u64, vtable: FoundVtable) -> Option<Family<'a>> {
        if let Some(known) = self.families.get(&address) {
            return Some(known.clone());
        }
        let object = self.objects.holding(vtable.poll)?;
        let (cell, frame) =
            (object.types().and_then(|types| types.of_task(vtable.poll)), object.frames(vtable.poll).swap_remove(0));
        let is_worker =
            cell.as_ref().is_some_and(|cell| cell.name.contains("BlockingTask<") && cell.name.contains(tokio::WORKER));
        let mut function = symbols::name(&frame);
        if function.starts_with(tokio::POLL.0) || symbols::is_nameless(&frame) {
            function = format!("the future that is polled at {:#x}", vtable.poll.wrapping_sub(object.bias));
        }
        self.notes
            .extend(object.names().and_then(|image| Some(format!("{}: {}.", object.module.name(), image.damage()?))));
        let family = Family { object, function: function.into(), cell, is_worker, vtable };
        self.families.insert(address, family.clone());
        Some(family)
    }

    fn fill(task: &mut TaskInfo, tree: Tree) {
        let polled = tree.awaits.iter().filter(|wait| wait.is_polled()).count();
        // Each await that we do not know of has a waker too.
        task.has_unknown_branch = tree.has_branches && task.wakers.is_none_or(|wakers| wakers as usize > polled);
        (task.awaits, task.holds) = (tree.awaits.into(), tree.holds.into());
    }

    /// `None` for a worker's loop, and for freed memory that only looks like a task.
    fn task(&mut self, address: u64, header: LiveHeader, family: &Family<'a>) -> Option<TaskInfo> {
        let memory = &self.target.memory;
        let mut task = TaskInfo {
            id: Some(memory.word(address.checked_add(family.vtable.id_offset)?)?),
            state: header.state,
            function: Rc::clone(&family.function),
            is_blocking_job: !header.has_owner,
            address,
            wakers: Some(header.wakers),
            ..TaskInfo::default()
        };
        let Some((cell, types)) = family.cell.clone().zip(family.object.types()) else {
            // Without types, a job cannot be told from a worker's loop.
            if header.has_owner {
                self.notes.insert(NO_TYPES.into());
            }
            return header.has_owner.then_some(task);
        };
        let cell = Value { memory, types, address, of: cell };
        let Some(stage) =
            cell.field("core").and_then(|core| core.field("stage")?.find(|it| it.of.path.ends_with("::Stage")))
        else {
            self.walker.unknown_layouts.insert(cell.of.path.clone());
            return Some(task);
        };
        let future = stage
            .variant()
            .filter(|(_, fields)| fields.of.name == "Running")
            .and_then(|(_, fields)| fields.field("__0"));
        if family.is_worker
            || (header.state != TaskPhase::Running
                && header.has_owner == (future.as_ref()?.of.role == Some(Role::BlockingJob)))
        {
            return None;
        }
        if let Some(future) = future.filter(|_| header.state != TaskPhase::Running) {
            Self::fill(&mut task, self.walker.walk(&future, family.object.module.name()));
        }
        Some(task)
    }

    fn root(&mut self, future: &Value<'a>, object: &LoadedObject) -> TaskInfo {
        let tree = self.walker.walk(future, object.module.name());
        let outermost = tree.awaits.first().and_then(|wait| wait.site.stack.last());
        let function = outermost.map_or("block_on".into(), |frame| symbols::name(frame).into());
        let mut task = TaskInfo { function, address: future.address, ..TaskInfo::default() };
        Self::fill(&mut task, tree);
        task
    }

    /// The future that this thread is parked in `block_on` for.
    fn find_root(&mut self, frames: &[ThreadRegisters]) -> Option<TaskInfo> {
        let (future, object) = roots::find(frames, &self.target.memory, self.objects)?;
        self.roots.insert(future.address, (future.clone(), object));
        Some(self.root(&future, object))
    }

    fn has_moved(&mut self, task: &TaskInfo) -> bool {
        let now = match self.roots.get(&task.address).cloned() {
            Some((future, object)) => Some(self.root(&future, object)),
            None => LiveHeader::read(&self.target.memory, task.address)
                .and_then(|header| self.task(task.address, header, &self.families.get(&header.vtable)?.clone())),
        };
        now.is_none_or(|now| (now.id, now.state, &now.awaits) != (task.id, task.state, &task.awaits))
    }

    /// Leaves only the findings whose tasks stay where they are.
    fn recheck(&mut self, proofs: &mut Vec<Proof>, tasks: &[TaskInfo]) {
        for _ in 0..RECHECKS {
            if proofs.is_empty() {
                return;
            }
            std::thread::sleep(RECHECK_GAP);
            self.target.memory.refresh();
            proofs.retain(|proof| {
                let is_still = proof.at_fault.iter().take(MAX_RECHECKED).all(|link| !self.has_moved(&tasks[link.task]));
                // A holder harms no one unless some task goes on waiting for it.
                let needs_waiter = proof.hang == proofs::Hang::Held && proof.threads.is_empty();
                is_still
                    && (!needs_waiter
                        || proof.behind.iter().take(MAX_RECHECKED).any(|link| !self.has_moved(&tasks[link.task])))
            });
        }
    }
}

fn named(thread: &InspectedThread, frames: &[ThreadRegisters], is_whole: bool, objects: &Objects) -> ThreadStack {
    let mut stack: Vec<_> =
        frames.iter().filter_map(|frame| Some(objects.holding(frame.pc)?.frames(frame.pc))).flatten().collect();
    if !is_whole && !stack.is_empty() {
        stack.push(Frame::cut().into());
    }
    let stack: Stack = stack.into_iter().collect();
    let is_idle = frames::is_parked(&stack) || frames::is_idle_in_pool(&stack);
    ThreadStack { id: thread.id, name: thread.name.clone(), stack, is_idle }
}

/// `debug` names files or folders with debug information. `own` names more crates that count as the program's.
pub fn dump(source: &DumpSource, debug: &[PathBuf], own: &[String]) -> Result<Dump, String> {
    let target = source.open()?;
    let objects = Objects::find(&target, debug)?;
    target.memory.code.get_or_init(|| objects.0.iter().map(|object| object.code.clone()).collect());
    let program = objects.0.iter().find(|object| object.module.is_program);
    let mut notes: BTreeSet<String> = target.notes.iter().cloned().collect();
    if let Some(program) = program.filter(|program| program.names().is_none()) {
        notes.insert(format!("The build that ran is no longer at {}. Give it with --debug.", program.module.path));
    }
    let (families, roots) = Default::default();
    let mut reader =
        TaskReader { target: &target, objects: &objects, walker: TreeWalker::new(own), families, roots, notes };

    // The stacks are read first, while they still match the registers.
    let mut unwinder = StackUnwinder::new(&target, &objects);
    let unwound: Vec<_> = target
        .threads
        .iter()
        .map(|thread| thread.registers.map(|it| unwinder.unwind(it)).unwrap_or_default())
        .collect();
    let (mut tasks, mut threads) = (Vec::new(), Vec::new());
    for (thread, (stack, is_whole)) in target.threads.iter().zip(&unwound) {
        let mut named = named(thread, stack, *is_whole, &objects);
        let is_asleep = named.is_idle || named.stack.iter().any(|frame| names::parks_block_on(&frame.symbol));
        if is_asleep && let Some(root) = reader.find_root(stack) {
            named.is_idle |= root.awaits.iter().any(|wait| wait.site.place.is_own);
            tasks.push(TaskInfo { thread_id: Some(thread.id), ..root });
        }
        threads.push(named);
    }
    target.memory.refresh();
    scan::for_each_task(&target, &objects, |address, header, vtable| {
        let found = reader.family(header.vtable, vtable).and_then(|family| reader.task(address, header, &family));
        let Some(mut task) = found else { return };
        if let Some(last) = tasks.last().filter(|last| last.awaits == task.awaits) {
            task.awaits = Rc::clone(&last.awaits);
        }
        tasks.push(task);
    });
    tasks.sort_unstable_by_key(|task| task.id);
    holders::check(&mut tasks);

    let blocked: Vec<(u32, u64)> =
        target.threads.iter().filter_map(|thread| Some((thread.id, thread.argument?))).collect();
    let (mut proofs, mut peers, mut now_ns) = (proofs::find(&tasks, &blocked), HashMap::default(), None);
    if let Some(id) = target.process_id {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now_ns = Some(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64);
        let describe = inspected::describe_socket(id);
        peers.extend(
            reader
                .walker
                .descriptors
                .iter()
                .filter_map(|(&resource, &descriptor)| Some((resource, describe(descriptor)?))),
        );
        reader.recheck(&mut proofs, &tasks);
        target.memory.refresh();
        if target.memory.word(target.files[0].start).is_none() {
            reader
                .notes
                .insert("The process ended while it was being read, so tasks and findings may be missing.".into());
        }
    }
    let TaskReader { walker, mut notes, .. } = reader;
    for path in walker.unknown_layouts {
        notes
            .insert(format!("The layout of {path} is not one that this version knows, so those values were left out."));
    }
    if walker.has_reached_limit {
        notes.insert(
            "A task's future is over 400 levels deep or has over 4 million values, so part of it was left out.".into(),
        );
    }
    let program = program.map_or(String::new(), |program| program.module.name().into());
    Ok(Dump { program, tasks, threads, proofs, peers, now_ns, notes })
}

//! Makes each stack of `async` bodies once, however many tasks are at it.

use crate::model::{AwaitSite, HoldSite};
use foldhash::{HashMap, HashSet};
use pollcatch_analysis::waits::{AwaitKind, Awaited, Place};
use pollcatch_stacks::symbols::{self, Owner};
use pollcatch_stacks::{Frame, Stack};
use std::rc::Rc;
use std::sync::Arc;

/// The number of a stack. 0 is the empty one.
pub(super) type StackId = usize;

/// The variable that keeps a future which is not polled, and the stack of that variable's function.
pub(super) type Keeper = (Rc<str>, StackId);

/// What a future waits for. `None` if its callers' names must say, as they must for a semaphore.
pub(super) type Wanted = Option<(AwaitKind, &'static str)>;

#[derive(Default)]
pub(super) struct Sites {
    /// Each stack but the empty one: its caller's, and its innermost frame.
    stacks: Vec<(StackId, Arc<Frame>)>,
    /// For each of those, whether that frame is the program's own.
    are_own: Vec<bool>,
    /// By the caller's stack, and the address of the type or the variant that the frame is made from.
    numbers: HashMap<(StackId, usize), StackId>,
    awaits: HashMap<(StackId, Option<Keeper>), Rc<AwaitSite>>,
    holds: HashSet<Rc<HoldSite>>,
    pub(super) own: Vec<String>,
}

impl Sites {
    pub(super) fn push<T>(&mut self, caller: StackId, source: &T, frame: impl FnOnce() -> Frame) -> StackId {
        *self.numbers.entry((caller, std::ptr::from_ref(source).addr())).or_insert_with(|| {
            let frame = frame();
            self.are_own.push(symbols::owner(&frame, &self.own) == Owner::Own);
            self.stacks.push((caller, frame.into()));
            self.stacks.len()
        })
    }

    fn stack(&self, id: StackId) -> Stack {
        let entry = |id: StackId| self.stacks.get(id.checked_sub(1)?);
        std::iter::successors(entry(id), |(caller, _)| entry(*caller)).map(|(_, frame)| Arc::clone(frame)).collect()
    }

    pub(super) fn is_own(&self, id: StackId) -> bool {
        id > 0 && self.are_own[id - 1]
    }

    pub(super) fn await_site(&mut self, id: StackId, keeper: Option<Keeper>, wanted: Wanted) -> Rc<AwaitSite> {
        let key = (id, keeper);
        if let Some(known) = self.awaits.get(&key) {
            return Rc::clone(known);
        }
        let stack = self.stack(id);
        let (place, index) = Place::of(&stack, &self.own);
        let outer = stack.iter().skip(index.map_or(usize::MAX, |index| index + 1));
        let callers = outer.filter(|frame| symbols::owner(frame, &self.own) == Owner::Own);
        let callers = callers.map(|frame| Place::of(&Stack::from_iter([Arc::clone(frame)]), &self.own).0).collect();
        let by_names = Awaited::of(&stack, Default::default());
        let (kind, what) = wanted.unwrap_or((by_names.kind, by_names.words));
        let unpolled_in = key.1.clone().map(|(variable, id)| (variable, Place::of(&self.stack(id), &self.own).0));
        let site = Rc::new(AwaitSite { stack, place, callers, kind, what, unpolled_in });
        self.awaits.insert(key, Rc::clone(&site));
        site
    }

    pub(super) fn hold_site(&mut self, site: HoldSite) -> Rc<HoldSite> {
        if let Some(known) = self.holds.get(&site) {
            return Rc::clone(known);
        }
        let site = Rc::new(site);
        self.holds.insert(Rc::clone(&site));
        site
    }
}

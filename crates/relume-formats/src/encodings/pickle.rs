//! Python's pickles, protocols 2 to 5, as data: a call is recorded, and never made.
//!
//! Objects refer to each other by index, so sharing and cycles cost nothing and dropping does not recurse.

use std::collections::HashMap;
use std::ops::Index;

use super::cursor::{Cursor, signed};
use crate::error::Parsed;
use crate::limits;

const DAMAGED: &str = "its pickle is damaged";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Id(usize);

pub enum Object<'a> {
    None,
    Bool(bool),
    Int(i64),
    Text(&'a str),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A module and a name in it.
    Global(&'a str, &'a str),
    /// What calling `function` would give, and the keys and values then set on it.
    Call {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
    },
    /// Something kept outside the pickle, and its description.
    Persistent(Id),
    /// A value that describes no tensor, such as a float, a set or bytes.
    Other,
}

pub struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle, and leaves the cursor after it.
    pub fn parse(cursor: &mut Cursor<'a>) -> Parsed<Self> {
        let mut machine = Machine::default();
        // Every step adds at most one object, and real pickles take two or three steps for each.
        for _ in 0..3 * limits::VALUES {
            match cursor.byte()? {
                b'.' => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                _ if machine.objects.len() > limits::VALUES => break,
                opcode => machine.step(opcode, cursor)?,
            }
        }
        Err("its pickle is too large for a checkpoint".into())
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self[id] { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(value) = self[id] { value.try_into().ok() } else { None }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self[id] { Some(items) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        if let Object::Global(module, name) = self[id] { Some((module, name)) } else { None }
    }

    /// The keys and values of a dict, be it plain, ordered or with a default.
    pub fn entries(&self, id: Id) -> Option<impl Iterator<Item = [Id; 2]>> {
        let (pairs, items) = match &self[id] {
            Object::Dict(items) => (None, items),
            Object::Call { function, arguments, items } => match self.global(*function)? {
                // Python 2 passed the entries to the constructor.
                ("collections", "OrderedDict") => (self.sequence(*arguments)?.first(), items),
                ("collections", "defaultdict") => (None, items),
                _ => return None,
            },
            _ => return None,
        };
        let pairs = pairs.and_then(|&pairs| self.sequence(pairs)).unwrap_or_default();
        let pairs = pairs.iter().map_while(|&pair| self.sequence(pair)?.try_into().ok());
        Some(pairs.chain(items.as_chunks().0.iter().copied()))
    }

    /// A dict's value for this key.
    pub fn get(&self, id: Id, key: &str) -> Option<Id> {
        self.entries(id)?.find(|&[name, _]| self.text(name) == Some(key)).map(|[_, value]| value)
    }
}

impl<'a> Index<Id> for Pickle<'a> {
    type Output = Object<'a>;

    fn index(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0]
    }
}

#[derive(Default)]
struct Machine<'a> {
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<()> {
        match opcode {
            // PROTO, FRAME
            0x80 => drop(cursor.take(1)?),
            0x95 => drop(cursor.take(8)?),
            // MARK, POP, DUP
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'2' => self.stack.push(self.top()?),
            // POP_MARK, and ADDITEMS to a set
            b'1' | 0x90 => drop(self.pop_to_mark()?),
            // BUILD: attributes, such as a state dict's `_metadata`, hold no weights.
            b'b' => drop(self.pop()?),
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' => self.memo_put(cursor.little(1)?)?,
            b'r' => self.memo_put(cursor.little(4)?)?,
            0x94 => self.memo_put(self.memo.len() as u64)?,
            // BINGET, LONG_BINGET
            b'h' => self.memo_get(cursor.little(1)?)?,
            b'j' => self.memo_get(cursor.little(4)?)?,
            // APPEND, APPENDS
            b'a' | b'e' => {
                let added = if opcode == b'a' { self.pop_many(1)? } else { self.pop_to_mark()? };
                match self.top_object()? {
                    Object::Sequence(items) => items.extend(added),
                    Object::Call { .. } => {}
                    _ => return Err(DAMAGED.into()),
                }
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let added = if opcode == b's' { self.pop_many(2)? } else { self.pop_to_mark()? };
                match self.top_object()? {
                    Object::Dict(items) | Object::Call { items, .. } if added.len() % 2 == 0 => items.extend(added),
                    _ => return Err(DAMAGED.into()),
                }
            }
            _ => {
                let object = self.construct(opcode, cursor)?;
                self.stack.push(Id(self.objects.len()));
                self.objects.push(object);
            }
        }
        Ok(())
    }

    fn construct(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Parsed<Object<'a>> {
        let text = |bytes| str::from_utf8(bytes).map_or(Object::Other, Object::Text);
        Ok(match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            // BININT1, BININT2, BININT, LONG1, LONG4
            b'K' => Object::Int(cursor.little(1)?.cast_signed()),
            b'M' => Object::Int(cursor.little(2)?.cast_signed()),
            b'J' => Object::Int(signed(cursor.little(4)?, 4)),
            0x8a => long(cursor.counted(1)?)?,
            0x8b => long(cursor.counted(4)?)?,
            // INT, which Python 2 wrote for integers beyond 32 bits
            b'I' => String::from_utf8_lossy(cursor.line()?).parse().map_or(Object::Other, Object::Int),
            // The three BINUNICODEs, and Python 2's two BINSTRINGs
            0x8c | b'U' => text(cursor.counted(1)?),
            b'X' | b'T' => text(cursor.counted(4)?),
            0x8d => text(cursor.counted(8)?),
            // BINFLOAT, the three BINBYTES, BYTEARRAY8, EMPTY_SET, FROZENSET
            b'G' => cursor.take(8).map(|_| Object::Other)?,
            b'C' => cursor.counted(1).map(|_| Object::Other)?,
            b'B' => cursor.counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => cursor.counted(8).map(|_| Object::Other)?,
            0x8f => Object::Other,
            0x91 => self.pop_to_mark().map(|_| Object::Other)?,
            // Tuples and lists: empty, of one to three, or back to the mark
            b')' | b']' => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop_many(usize::from(opcode - 0x84))?),
            b't' | b'l' => Object::Sequence(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_to_mark()?),
            // GLOBAL, STACK_GLOBAL
            b'c' => global(&text(cursor.line()?), &text(cursor.line()?))?,
            0x93 => {
                let parts = self.pop_many(2)?;
                global(&self.objects[parts[0].0], &self.objects[parts[1].0])?
            }
            // REDUCE, NEWOBJ, and NEWOBJ_EX with its keywords
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_many(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call { function: parts[0], arguments: parts[1], items: Vec::new() }
            }
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Err(format!("its pickle is damaged, or uses the unsupported opcode {opcode:#04x}")),
        })
    }

    fn top(&self) -> Parsed<Id> {
        self.stack.last().copied().ok_or_else(|| DAMAGED.into())
    }

    fn top_object(&mut self) -> Parsed<&mut Object<'a>> {
        let top = self.top()?;
        Ok(&mut self.objects[top.0])
    }

    fn pop(&mut self) -> Parsed<Id> {
        self.stack.pop().ok_or_else(|| DAMAGED.into())
    }

    fn pop_many(&mut self, count: usize) -> Parsed<Vec<Id>> {
        let start = self.stack.len().checked_sub(count).ok_or(DAMAGED)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Parsed<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or(DAMAGED)?;
        self.pop_many(count)
    }

    fn memo_put(&mut self, key: u64) -> Parsed<()> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn memo_get(&mut self, key: u64) -> Parsed<()> {
        self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
        Ok(())
    }
}

fn long<'a>(bytes: &[u8]) -> Parsed<Object<'a>> {
    Ok(match bytes.len() {
        0 => Object::Int(0),
        width @ 1..=8 => Object::Int(signed(Cursor(bytes).little(width)?, width)),
        _ => Object::Other,
    })
}

fn global<'a>(module: &Object<'a>, name: &Object<'a>) -> Parsed<Object<'a>> {
    match (module, name) {
        (Object::Text(module), Object::Text(name)) => Ok(Object::Global(module, name)),
        _ => Err(DAMAGED.into()),
    }
}

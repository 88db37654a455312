//! Python's pickle format, as data only.
//!
//! P1. No opcode that names or calls code is carried out: each is an error.

use super::{
    ReadError,
    error::quote,
    limits,
    objects::{Document, Objects, Value},
};
use std::io::{self, BufRead, Read};

/// A pickle that is all of `input`.
pub(super) fn load(mut input: impl BufRead) -> Result<Document, ReadError> {
    let document = load_next(&mut input)?;
    // Reading to the end also makes a decompressor verify its checksum.
    match input.fill_buf()? {
        [] => Ok(document),
        _ => Err(ReadError::new(
            "more data follows the pickle: save each snapshot to a file of its own",
        )),
    }
}

/// The pickle that `input` starts with.
pub(super) fn load_next(input: impl BufRead) -> Result<Document, ReadError> {
    let mut machine = Machine {
        input,
        objects: Objects::default(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    loop {
        match machine.bytes()? {
            [b'.'] => break,
            [opcode] => machine.step(opcode)?,
        }
    }
    let (root, objects) = (machine.pop()?, machine.objects);
    Ok(Document { objects, root })
}

struct Machine<R> {
    input: R,
    objects: Objects,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Option<Value>>,
}

impl<R: BufRead> Machine<R> {
    /// Carries out one opcode. The names are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Result<(), ReadError> {
        let value = match opcode {
            // PROTO, FRAME
            0x80 => return self.check_protocol(),
            0x95 => return self.bytes::<8>().map(drop),
            // MARK, POP, POP_MARK, DUP
            b'(' => return self.mark(),
            b'0' => return self.pop().map(drop),
            b'1' => return self.last_mark().map(|start| self.stack.truncate(start)),
            b'2' => self.top()?,
            // NONE, NEWTRUE, NEWFALSE, BINFLOAT, FLOAT
            b'N' => Value::Other,
            0x88 | 0x89 => Value::Small((opcode == 0x88).into()),
            b'G' => self.bytes::<8>().map(|_| Value::Other)?,
            b'F' => self.line().map(|_| Value::Other)?,
            // BININT1, BININT2, BININT, LONG1, LONG4, INT and LONG
            b'K' => Value::Small(self.unsigned::<1>()? as u32),
            b'M' => Value::Small(self.unsigned::<2>()? as u32),
            b'J' => {
                u32::try_from(i32::from_le_bytes(self.bytes()?)).map_or(Value::Other, Value::Small)
            }
            0x8A => self.long::<1>()?,
            0x8B => self.long::<4>()?,
            b'I' | b'L' => self.decimal().and_then(|number| self.number(number))?,
            // Strings and bytes, by the width of their length; UNICODE
            0x8C | b'C' | b'U' => self.counted_text::<1>()?,
            b'X' | b'B' | b'T' => self.counted_text::<4>()?,
            0x8D | 0x8E | 0x96 => self.counted_text::<8>()?,
            b'V' => self.line().and_then(|line| self.objects.add_text(&line))?,
            // EMPTY_LIST, EMPTY_TUPLE and EMPTY_SET, EMPTY_DICT
            b']' | b')' | 0x8F => Value::List(self.container(self.stack.len())?),
            b'}' => Value::Dict(self.container(self.stack.len())?),
            // LIST, TUPLE and FROZENSET, DICT, TUPLE1 to TUPLE3
            b'l' | b't' | 0x91 => Value::List(self.marked_container()?),
            b'd' => Value::Dict(self.marked_container()?),
            0x85..=0x87 => Value::List(self.container(self.last(usize::from(opcode - 0x84))?)?),
            // APPEND, SETITEM, APPENDS and ADDITEMS, SETITEMS
            b'a' => return self.extend(self.last(1)?, false),
            b's' => return self.extend(self.last(2)?, true),
            b'e' | 0x90 => return self.last_mark().and_then(|start| self.extend(start, false)),
            b'u' => return self.last_mark().and_then(|start| self.extend(start, true)),
            // MEMOIZE, BINPUT, LONG_BINPUT, PUT, and the three GETs
            0x94 => return self.put(self.memo.len() as u64),
            b'q' => return self.unsigned::<1>().and_then(|index| self.put(index)),
            b'r' => return self.unsigned::<4>().and_then(|index| self.put(index)),
            b'p' => return self.decimal_index().and_then(|index| self.put(index)),
            b'h' => self.unsigned::<1>().and_then(|index| self.get(index))?,
            b'j' => self.unsigned::<4>().and_then(|index| self.get(index))?,
            b'g' => self.decimal_index().and_then(|index| self.get(index))?,
            _ => return Err(self.refuse(opcode)),
        };
        if self.stack.len() == limits::PICKLE_STACK {
            return Err(ReadError::over_limit(
                limits::PICKLE_STACK,
                "loose values in a pickle",
            ));
        }
        self.stack.push(value);
        Ok(())
    }

    /// P1.
    fn refuse(&mut self, opcode: u8) -> ReadError {
        let name = match opcode {
            // GLOBAL and INST, STACK_GLOBAL
            b'c' | b'i' => [(); 2].map(|()| self.line().unwrap_or_default()),
            0x93 => {
                let [name, module] = [(); 2].map(|()| self.stack.pop().unwrap_or(Value::Other));
                [module, name].map(|part| self.objects.text(part).unwrap_or_default().to_vec())
            }
            // REDUCE, BUILD, OBJ, NEWOBJ, NEWOBJ_EX, EXT1 to EXT4, PERSID, BINPERSID
            b'R' | b'b' | b'o' | 0x81..=0x84 | 0x92 | b'P' | b'Q' => Default::default(),
            _ => return damaged(&format!("{opcode:#04x} is no opcode of plain data")),
        };
        let what = match name.join(&b'.') {
            dot if dot.len() == 1 => format!("opcode {opcode:#04x}"),
            name => quote(&name),
        };
        ReadError::new(format!(
            "refused: the pickle names code ({what}), and a memory snapshot is data only; nothing was run"
        ))
    }

    fn check_protocol(&mut self) -> Result<(), ReadError> {
        match self.bytes()? {
            [0..=5] => Ok(()),
            [newer] => Err(damaged(&format!("protocol {newer} is unknown"))),
        }
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map_err(from_io)?;
        Ok(bytes)
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64, ReadError> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.bytes::<N>()?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their length.
    fn counted<const N: usize>(&mut self) -> Result<Vec<u8>, ReadError> {
        let len = self.unsigned::<N>()?;
        if len > limits::STRING_BYTES {
            return Err(ReadError::over_limit(
                limits::STRING_BYTES,
                "bytes in a string",
            ));
        }
        let mut bytes = vec![0; len as usize];
        self.input.read_exact(&mut bytes).map_err(from_io)?;
        Ok(bytes)
    }

    fn line(&mut self) -> Result<Vec<u8>, ReadError> {
        let mut line = Vec::new();
        let mut input = self.input.by_ref().take(limits::STRING_BYTES);
        input.read_until(b'\n', &mut line)?;
        match line.pop() {
            Some(b'\n') => Ok(line),
            _ => Err(damaged("a line has no end")),
        }
    }

    fn decimal(&mut self) -> Result<Option<u64>, ReadError> {
        let line = self.line()?;
        let digits = String::from_utf8_lossy(&line);
        Ok(digits.trim_end_matches('L').parse().ok())
    }

    fn decimal_index(&mut self) -> Result<u64, ReadError> {
        (self.decimal()?).ok_or_else(|| damaged("an index is not a number"))
    }

    fn long<const N: usize>(&mut self) -> Result<Value, ReadError> {
        let bytes = self.counted::<N>()?;
        let negative = bytes.last().is_some_and(|&top| top >= 0x80);
        let number = (bytes.iter().rev()).try_fold(0u64, |sum, &byte| {
            Some(sum.checked_mul(256)? | u64::from(byte))
        });
        self.number(number.filter(|_| !negative))
    }

    fn number(&mut self, number: Option<u64>) -> Result<Value, ReadError> {
        number.map_or(Ok(Value::Other), |number| self.objects.add_number(number))
    }

    fn counted_text<const N: usize>(&mut self) -> Result<Value, ReadError> {
        let text = self.counted::<N>()?;
        self.objects.add_text(&text)
    }

    fn mark(&mut self) -> Result<(), ReadError> {
        if self.marks.len() == limits::PICKLE_NESTING {
            return Err(ReadError::over_limit(
                limits::PICKLE_NESTING,
                "levels of nesting",
            ));
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    /// Where the values above the last mark start. Removes the mark.
    fn last_mark(&mut self) -> Result<usize, ReadError> {
        let mark = self.marks.pop().filter(|&mark| mark <= self.stack.len());
        mark.ok_or_else(|| damaged("a mark is missing"))
    }

    /// Where the last `count` values start.
    fn last(&self, count: usize) -> Result<usize, ReadError> {
        (self.stack.len().checked_sub(count)).ok_or_else(|| damaged("a value is missing"))
    }

    fn top(&self) -> Result<Value, ReadError> {
        Ok(self.stack[self.last(1)?])
    }

    fn pop(&mut self) -> Result<Value, ReadError> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    /// Moves the values from `start` on into a new container.
    fn container(&mut self, start: usize) -> Result<u32, ReadError> {
        self.objects
            .add_container(self.stack.drain(start..).as_slice())
    }

    fn marked_container(&mut self) -> Result<u32, ReadError> {
        let start = self.last_mark()?;
        self.container(start)
    }

    /// Moves the values from `start` on into the container below them.
    fn extend(&mut self, start: usize, as_pairs: bool) -> Result<(), ReadError> {
        let index = match (self.stack[..start].last(), as_pairs) {
            (Some(&Value::List(index)), false) => index,
            (Some(&Value::Dict(index)), true) if (self.stack.len() - start).is_multiple_of(2) => {
                index
            }
            _ => return Err(damaged("items have no container")),
        };
        self.objects
            .extend(index, self.stack.drain(start..).as_slice())
    }

    fn put(&mut self, index: u64) -> Result<(), ReadError> {
        // Picklers number their objects in order, from 0 or 1.
        if index > self.memo.len() as u64 + u64::from(u8::MAX) {
            return Err(damaged("an object's number is out of order"));
        }
        let len = self.memo.len().max(index as usize + 1);
        self.objects
            .charge((len - self.memo.len()) * size_of::<Option<Value>>())?;
        self.memo.resize(len, None);
        self.memo[index as usize] = Some(self.top()?);
        Ok(())
    }

    fn get(&self, index: u64) -> Result<Value, ReadError> {
        let index = usize::try_from(index).ok();
        let value = index.and_then(|index| *self.memo.get(index)?);
        value.ok_or_else(|| damaged("it refers to an object that it never made"))
    }
}

fn damaged(how: &str) -> ReadError {
    ReadError::new(format!("the pickle is damaged: {how}"))
}

fn from_io(error: io::Error) -> ReadError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => ReadError::new("the pickle is cut off"),
        _ => error.into(),
    }
}

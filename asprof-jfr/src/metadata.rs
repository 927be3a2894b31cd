//! A chunk's description of its types, and the decoding that it drives.

use crate::cursor::Cursor;
use crate::error::{Decoded, Fault};
use foldhash::HashMap;
use std::sync::Arc;

pub(crate) const MAX_LEN: usize = 16 << 20;
pub(crate) const MAX_DEPTH: u32 = 16;
pub(crate) const TOO_DEEP: Fault = Fault::Limit(&"it is nested more than 16 deep");
const MAX_FIELDS: usize = 1024;

/// How a value of a class is laid out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape {
    Fixed(u8),
    Int,
    Text,
    Fields,
}

#[derive(Clone, Debug)]
pub(crate) struct Field {
    name: Arc<str>,
    /// An index into `Metadata::classes`.
    pub(crate) class: usize,
    /// The value is a key into the class's constant pool.
    pub(crate) pooled: bool,
    pub(crate) array: bool,
    /// Of one element, as it is stored here.
    pub(crate) shape: Shape,
}

#[derive(Debug)]
pub(crate) struct Class {
    pub(crate) id: u64,
    pub(crate) name: Arc<str>,
    pub(crate) shape: Shape,
    pub(crate) fields: Vec<Field>,
}

impl Class {
    pub(crate) fn position(&self, field: &str) -> Option<usize> {
        self.fields.iter().position(|candidate| &*candidate.name == field)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Metadata {
    pub(crate) classes: Vec<Class>,
    by_id: HashMap<u64, usize>,
}

/// The attributes that matter, of a `class` or a `field` element.
#[derive(Default)]
struct Element {
    name: Option<Arc<str>>,
    id: Option<u64>,
    class: Option<u64>,
    pooled: bool,
    array: bool,
    fields: Vec<Element>,
}

impl Metadata {
    /// Reads a metadata record from its string table on.
    pub(crate) fn parse(mut input: Cursor<'_>) -> Decoded<Metadata> {
        let count = input.count()?;
        if count > 1 << 20 {
            return Err(Fault::Limit(&"it has more than 1,048,576 strings"));
        }
        let strings =
            (0..count).map(|_| Ok(input.text()?.decode().unwrap_or_default())).collect::<Decoded<Vec<_>>>()?;
        let mut elements = Vec::new();
        read_element(&mut input, &strings, &mut elements, 0)?;

        const INCOMPLETE: Fault = Fault::Damaged(&"a type or a field lacks its name or its class");
        let mut metadata = Metadata::default();
        for element in &elements {
            let (id, name) = element.id.zip(element.name.clone()).ok_or(INCOMPLETE)?;
            let shape = match &*name {
                "boolean" | "byte" => Shape::Fixed(1),
                "float" => Shape::Fixed(4),
                "double" => Shape::Fixed(8),
                "char" | "short" | "int" | "long" => Shape::Int,
                "java.lang.String" => Shape::Text,
                _ => Shape::Fields,
            };
            metadata.by_id.insert(id, metadata.classes.len());
            metadata.classes.push(Class { id, name, shape, fields: Vec::new() });
        }
        for (index, element) in elements.into_iter().enumerate() {
            for Element { name, class, pooled, array, .. } in element.fields {
                let (name, class) = name.zip(class.and_then(|id| metadata.index_of(id))).ok_or(INCOMPLETE)?;
                let shape = if pooled { Shape::Int } else { metadata.classes[class].shape };
                metadata.classes[index].fields.push(Field { name, class, pooled, array, shape });
            }
        }
        Ok(metadata)
    }

    pub(crate) fn index_of(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        self.classes.iter().position(|class| &*class.name == name)
    }

    /// Skips one value. Each takes a byte at least, so the work is bounded by the input's size times the depth.
    #[inline]
    pub(crate) fn skip_value(&self, shape: Shape, class: usize, input: &mut Cursor<'_>, depth: u32) -> Decoded<()> {
        match shape {
            Shape::Int => input.int().map(drop),
            Shape::Fixed(len) => input.bytes(len.into()).map(drop),
            Shape::Text => input.text().map(drop),
            Shape::Fields => self.skip_fields(class, input, depth + 1),
        }
    }

    fn skip_fields(&self, class: usize, input: &mut Cursor<'_>, depth: u32) -> Decoded<()> {
        match &self.classes[class].fields[..] {
            _ if depth > MAX_DEPTH => Err(TOO_DEEP),
            [] => Err(Fault::Damaged(&"a value's type has no fields")),
            fields => {
                for field in fields.iter() {
                    self.skip_field(field, input, depth)?;
                }
                Ok(())
            }
        }
    }

    #[inline]
    pub(crate) fn skip_field(&self, field: &Field, input: &mut Cursor<'_>, depth: u32) -> Decoded<()> {
        let count = if field.array { input.count()? } else { 1 };
        for _ in 0..count {
            self.skip_value(field.shape, field.class, input, depth)?;
        }
        Ok(())
    }

    /// The named field of the object at `input`, and where its value starts.
    pub(crate) fn field<'a>(&self, class: usize, mut input: Cursor<'a>, name: &str) -> Option<(&Field, Cursor<'a>)> {
        let class = &self.classes[class];
        let position = class.position(name)?;
        class.fields[..position].iter().try_for_each(|field| self.skip_field(field, &mut input, 0)).ok()?;
        Some((&class.fields[position], input))
    }
}

/// Adds the classes under this element to `classes`, and returns the element if it is a field.
fn read_element(
    input: &mut Cursor<'_>,
    strings: &[Arc<str>],
    classes: &mut Vec<Element>,
    depth: u32,
) -> Decoded<Option<Element>> {
    if depth > MAX_DEPTH {
        return Err(TOO_DEEP);
    }
    let string = |input: &mut Cursor<'_>| {
        let index = usize::try_from(input.int()?).unwrap_or(usize::MAX);
        strings.get(index).ok_or(Fault::Damaged(&"it names a string that it does not have"))
    };
    let number = |text: &str| text.get(..text.len().min(21))?.parse().ok();
    let tag = string(input)?;
    let mut element = Element::default();
    for _ in 0..input.count()? {
        let (key, value) = (string(input)?, string(input)?);
        match &**key {
            "name" => element.name = Some(Arc::clone(value)),
            "id" => element.id = number(value),
            "class" => element.class = number(value),
            "constantPool" => element.pooled = &**value == "true",
            "dimension" => element.array = &**value == "1",
            _ => {}
        }
    }
    for _ in 0..input.count()? {
        element.fields.extend(read_element(input, strings, classes, depth + 1)?);
        if element.fields.len() > MAX_FIELDS || classes.len() > 1 << 16 {
            return Err(Fault::Limit(&"it has more than 65,536 types, or more than 1,024 fields in one"));
        }
    }
    match &**tag {
        "field" => return Ok(Some(Element { fields: Vec::new(), ..element })),
        "class" => classes.push(element),
        _ => {}
    }
    Ok(None)
}

//! JSON objects whose values stay text, so that what we do not understand passes through intact.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Members are found by scanning, and each takes many times its size in the text.
const MAX_MEMBERS: usize = 1024;

/// The JSON text of one value, with no space around it.
pub(crate) type Raw<'a> = Cow<'a, str>;

/// An object's members in their order. Where a key repeats, the last one counts, as in the engines.
#[derive(Clone, Debug, Default)]
pub struct Object<'a>(Vec<(Cow<'a, str>, Raw<'a>)>);

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        // What cannot be split is parsed in full, for the error.
        Self::split(json).map_or_else(|| serde_json::from_str(json), Ok)
    }

    /// Reads each value once, where serde's `RawValue` reads it twice.
    fn split(json: &'a str) -> Option<Self> {
        let mut rest = after(json, '{')?;
        let mut members = Vec::with_capacity(8);
        while members.len() < MAX_MEMBERS {
            let (Key(key), _) = take_value(&mut rest)?;
            rest = after(rest, ':')?;
            members.push((key, take_value::<IgnoredAny>(&mut rest)?.1.into()));
            match after(rest, ',') {
                Some(more) => rest = more,
                None => return after(rest, '}')?.is_empty().then_some(Self(members)),
            }
        }
        None
    }

    /// A member's JSON text. `null` counts as absent.
    pub fn raw(&self, key: &str) -> Option<&str> {
        self.member(key).map(AsRef::as_ref)
    }

    /// A member, if it is there and is a `T`.
    pub fn get<'s, T: Deserialize<'s>>(&'s self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?).ok()
    }

    pub fn set(&mut self, key: &'static str, value: impl Serialize) {
        self.set_raw(key, to_raw(value));
    }

    pub(crate) fn set_raw(&mut self, key: impl Into<Cow<'a, str>>, raw: impl Into<Raw<'a>>) {
        let key = key.into();
        self.remove(&key);
        self.0.push((key, raw.into()));
    }

    /// Unlike setting it, this leaves a member where it stands.
    pub(crate) fn replace(&mut self, key: &str, raw: &'a str) {
        if let Some((_, old)) = self.0.iter_mut().rfind(|(name, _)| name == key) {
            *old = raw.into();
        }
    }

    /// Removes a member and returns it, unless it was `null`.
    pub(crate) fn take(&mut self, key: &str) -> Option<Raw<'a>> {
        let taken = self.0.extract_if(.., |(name, _)| name == key).last();
        taken.map(|(_, raw)| raw).filter(|raw| raw != "null")
    }

    /// Like [`Self::take`], for a value that will be parsed further without a copy.
    pub(crate) fn take_borrowed(&mut self, key: &str) -> Option<&'a str> {
        match self.take(key)? {
            Cow::Borrowed(raw) => Some(raw),
            Cow::Owned(_) => None,
        }
    }

    /// With no new name, the member is removed.
    #[doc(hidden)]
    pub fn rename(&mut self, key: &str, new: Option<&'static str>) {
        if let Some((value, new)) = self.take(key).zip(new) {
            self.set_raw(new, value);
        }
    }

    pub(crate) fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| name != key);
    }

    /// Whether a member asks for something: it is there, and is not false, zero or empty.
    pub fn is_set(&self, key: &str) -> bool {
        self.raw(key)
            .is_some_and(|raw| !matches!(raw, "false" | "0" | "0.0" | "\"\"" | "[]" | "{}"))
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, raw)| (key.as_ref(), raw.as_ref()))
    }

    /// Adds another object's members without copying their text.
    pub(crate) fn extend_from(&mut self, other: &'a Object) {
        self.0
            .extend(other.members().map(|(key, raw)| (key.into(), raw.into())));
    }

    pub fn into_owned(self) -> Object<'static> {
        let own = |text: Cow<str>| Cow::Owned(text.into_owned());
        Object(
            self.0
                .into_iter()
                .map(|(key, raw)| (own(key), own(raw)))
                .collect(),
        )
    }

    /// Writes `,"key":value` for each member, to continue an object that is already open.
    pub(crate) fn write_members(&self, out: &mut String) {
        for (key, raw) in self.members() {
            out.push(',');
            write_key(key, out);
            out.push_str(raw);
        }
    }

    pub(crate) fn write(&self, out: &mut String) {
        out.push('{');
        for (position, (key, raw)) in self.members().enumerate() {
            if position > 0 {
                out.push(',');
            }
            write_key(key, out);
            out.push_str(raw);
        }
        out.push('}');
    }

    pub fn to_json(&self) -> String {
        let size = self
            .members()
            .map(|(key, raw)| key.len() + raw.len() + 4)
            .sum();
        let mut out = String::with_capacity(size);
        self.write(&mut out);
        out
    }

    fn member(&self, key: &str) -> Option<&Raw<'a>> {
        let (_, raw) = self.0.iter().rfind(|(name, _)| name == key)?;
        (raw != "null").then_some(raw)
    }
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

/// What follows `mark`, without the space on either side of it.
fn after(text: &str, mark: char) -> Option<&str> {
    let is_space = |character| matches!(character, ' ' | '\n' | '\r' | '\t');
    Some(
        text.trim_start_matches(is_space)
            .strip_prefix(mark)?
            .trim_start_matches(is_space),
    )
}

/// The value at the start of `rest`, and its text.
fn take_value<'a, T: Deserialize<'a>>(rest: &mut &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(rest).into_iter();
    let (value, text);
    value = values.next()?.ok()?;
    (text, *rest) = rest.split_at(values.byte_offset());
    Some((value, text))
}

impl<'de: 'a, 'a> Deserialize<'de> for Object<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Members;

        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a JSON object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::with_capacity(8);
                while let Some((Key(key), value)) = map.next_entry::<Key, &RawValue>()? {
                    if members.len() == MAX_MEMBERS {
                        return Err(serde::de::Error::custom(format_args!(
                            "an object has more than {MAX_MEMBERS} members"
                        )));
                    }
                    members.push((key, Cow::Borrowed(value.get())));
                }
                Ok(Object(members))
            }
        }

        deserializer.deserialize_map(Members)
    }
}

pub(crate) fn to_raw(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("our own values have string keys")
}

pub(crate) fn write_key(key: &str, out: &mut String) {
    if key
        .bytes()
        .all(|byte| byte >= b' ' && byte != b'"' && byte != b'\\')
    {
        out.push('"');
        out.push_str(key);
        out.push('"');
    } else {
        out.push_str(&to_raw(key));
    }
    out.push(':');
}

/// The still-escaped inside of a JSON string.
pub(crate) fn string_body(raw: &str) -> Option<&str> {
    raw.strip_prefix('"')?.strip_suffix('"')
}

/// Raw values are skipped without recursion, so serde's own depth limit never sees them.
pub(crate) fn nests_deeper_than(json: &[u8], limit: usize) -> bool {
    if memchr::memchr2_iter(b'[', b'{', json).nth(limit).is_none() {
        return false;
    }

    let mut depth = 0usize;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') if depth == limit => return true,
            (false, b'[' | b'{') => depth += 1,
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    false
}

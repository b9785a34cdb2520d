/// What a parser of bare bytes or text returns: its caller knows the file, and adds it with `At::at`.
pub(crate) type Parsed<T> = Result<T, String>;

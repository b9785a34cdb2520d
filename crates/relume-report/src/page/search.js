// A search box: what it matches, and stepping from one match to the next.

/** A shape in the one spelling that is searched. */
const searchableShape = (shape) => (shape ? `[${shape.join("x")}]` : "");

/** Whether a text has every word of a query. Its shapes may be written `[8, 64]`, `(8, 64)`, `8 × 64` or `8x64`. */
function matcher(query) {
  const words = query
    .toLowerCase()
    .replace(/\(([\d\s,]*?),?\s*\)/g, "[$1]")
    .replace(/\[\s+|\s+\]/g, (bracket) => bracket.trim())
    .replace(/(?<=\d)\s*(?:[,×]\s*|x\s*(?=\d))/g, "x")
    .split(/\s+/);
  return (searched) => words.every((word) => searched.toLowerCase().includes(word));
}

/** `find` is given a matcher, and returns the matches. Enter and the arrows `visit` one after another. */
function searchBox(label, find, visit) {
  let [matches, place] = [[], -1];
  const where = html("span.place", { "aria-live": "polite" });
  const tell = () => {
    where.textContent = !matches.length ? "no match" : `${whole(place + 1)} of ${whole(matches.length)}`;
    steps.hidden = !box.value.trim();
  };
  const step = (by) => {
    if (!matches.length || !box.value.trim()) return;
    place = (place + by + matches.length) % matches.length;
    visit(matches[place], place);
    tell();
  };
  const search = () => {
    [matches, place] = [find(matcher(box.value)), -1];
    tell();
    step(1);
  };
  const onkeydown = (event) => event.key === "Enter" && step(event.shiftKey ? -1 : 1);
  const box = html("input", { type: "search", placeholder: label, "aria-label": label, oninput: search, onkeydown });
  const steps = html(
    "span.steps",
    { hidden: "" },
    where,
    html("button", { onclick: () => step(-1), "aria-label": "Previous match" }, "↑"),
    html("button", { onclick: () => step(1), "aria-label": "Next match" }, "↓"),
  );
  return { element: text("span.search", box, steps), box, search };
}

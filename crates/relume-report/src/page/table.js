// Every tensor, to search and sort. Rows are made as they scroll into view.

/** Returns the function that narrows the table to a set of tensors. */
function drawTable(section) {
  const PAGE_ROWS = 100;
  const statistic = (key) => (tensor) => tensor.values?.[key];
  const columns = [
    {
      title: "Name",
      key: (tensor) => tensor.name,
      cell: (tensor) =>
        text(
          "td.name.mono",
          text(`i.dot.${tensor.kind}`),
          tensor.name,
          text("span.bad", fault(tensor) && `  ${fault(tensor)}`),
        ),
    },
    { title: "Shape", key: (tensor) => tensor.shape && shapeText(tensor.shape) },
    { title: "Type", key: (tensor) => tensor.dtype },
    { title: "Values", key: (tensor) => tensor.elements, format: count },
    {
      title: "Distribution",
      key: statistic("standard_deviation"),
      cell: (tensor) => text("td", histogram(tensor, 144, 22)),
    },
    { title: "Min", key: statistic("min"), format: real },
    { title: "Max", key: statistic("max"), format: real },
    { title: "Deviation", key: statistic("standard_deviation"), format: real },
  ].filter(({ key }) => tensors.some((tensor) => key(tensor) != null));
  let [order, chosen, found, lines] = [{ column: null, sign: 1 }, null, [], []];

  const [body, tally] = [text("tbody"), text("span")];
  const { element: finder, box, search: refresh } = searchBox("Search by name, shape or type", list, visit);
  const scope = html(
    "select",
    { "aria-label": "Which tensors", onchange: refresh },
    ["Parameters", "Training state", "Both"].map((name) => text("option", name)),
  );
  const selection = html("button", { onclick: () => ((chosen = null), refresh()) });
  scope.hidden = parameters.length === tensors.length;
  const headers = columns.map((column) => {
    const onclick = () => (
      (order = { column, sign: order.column === column ? -order.sign : column.format ? -1 : 1 }),
      refresh()
    );
    return text(column.format ? "th.number" : "th", html("button", { onclick }, column.title));
  });

  function row(tensor) {
    const plain = ({ key, format }) =>
      text(format ? "td.number" : "td", key(tensor) == null ? "" : (format ?? String)(key(tensor)));
    let detail = null;
    const toggle = () => {
      detail?.remove();
      detail = detail ? null : text("tr", html("td", { colspan: columns.length }, tensorDetail(tensor, 384)));
      if (detail) line.after(detail);
    };
    const line = html(
      "tr",
      pressable(toggle),
      columns.map((column) => column.cell?.(tensor) ?? plain(column)),
    );
    return line;
  }

  /** Fills the table with the tensors that are in scope and match, and returns them. */
  function list(isMatch) {
    const matches = (tensor) =>
      isMatch(`${tensor.name} ${searchableShape(tensor.shape)} ${tensor.dtype ?? ""} ${fault(tensor)}`);
    const isInScope = (tensor) => chosen?.has(tensor) ?? [!tensor.is_state, tensor.is_state, true][scope.selectedIndex];
    found = tensors.filter((tensor) => isInScope(tensor) && matches(tensor));
    const { key, format } = order.column ?? {};
    const compare = (a, b) => (format || typeof a === "number" ? a - b : collator.compare(a, b));
    // What has no value comes last, in either direction.
    if (key) found.sort((a, b) => (key(a) == null) - (key(b) == null) || order.sign * compare(key(a), key(b)));
    headers.forEach((header, index) =>
      header.setAttribute(
        "aria-sort",
        columns[index] !== order.column ? "none" : order.sign > 0 ? "ascending" : "descending",
      ),
    );
    const elements = sum(found, (tensor) => tensor.elements);
    [tally.textContent, selection.hidden, scroll.scrollTop] = [
      `${plural(found.length, "tensor")}${elements ? `, ${count(elements)} values` : ""}`,
      !chosen,
      0,
    ];
    body.replaceChildren();
    lines = [];
    extend();
    return found;
  }

  function extend() {
    const more = found.slice(lines.length, lines.length + PAGE_ROWS).map(row);
    lines.push(...more);
    body.append(...more);
  }

  function visit(_, place) {
    while (lines.length <= place) extend();
    body.querySelector(".chosen")?.classList.remove("chosen");
    lines[place].classList.add("chosen");
    const [line, frame] = [lines[place], scroll].map((element) => element.getBoundingClientRect());
    if (line.top < frame.top + line.height || line.bottom > frame.bottom)
      scroll.scrollTop += line.top - frame.top - frame.height / 2;
  }

  const onscroll = () => scroll.scrollTop + 2 * scroll.clientHeight > scroll.scrollHeight && extend();
  const scroll = html("div.scroll", { onscroll }, text("table", text("thead", text("tr", headers)), body));
  section.append(heading("Tensors", tally, selection, scope, finder), scroll);
  refresh();

  return (title, wanted) => {
    [chosen, box.value, selection.textContent] = [wanted, "", `${clipped(title, 48)} ✕`];
    refresh();
    section.scrollIntoView({ behavior: "smooth", block: "nearest" });
  };
}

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
  let [order, chosen, found] = [{ column: null, sign: 1 }, null, []];

  const [body, tally] = [text("tbody"), text("span")];
  const search = html("input", {
    type: "search",
    placeholder: "Search by name, shape or type",
    "aria-label": "Search tensors",
    oninput: refresh,
  });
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

  function refresh() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matches = (tensor) => {
      const searched =
        `${tensor.name} ${shapeText(tensor.shape)} ${tensor.shape?.join("x") ?? ""} ${tensor.dtype ?? ""} ${fault(tensor)}`.toLowerCase();
      return words.every((word) => searched.includes(word));
    };
    const isInScope = (tensor) => chosen?.has(tensor) ?? [!tensor.is_state, tensor.is_state, true][scope.selectedIndex];
    found = tensors.filter((tensor) => isInScope(tensor) && matches(tensor));
    const { key, format } = order.column ?? {};
    if (key)
      found.sort(
        (a, b) =>
          order.sign *
          (typeof (key(a) ?? key(b)) === "number" || format
            ? (key(a) ?? 0) - (key(b) ?? 0)
            : collator.compare(key(a), key(b))),
      );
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
    extend();
  }

  const extend = () => body.append(...found.splice(0, PAGE_ROWS).map(row));
  const onscroll = () => scroll.scrollTop + 2 * scroll.clientHeight > scroll.scrollHeight && extend();
  const scroll = html("div.scroll", { onscroll }, text("table", text("thead", text("tr", headers)), body));
  section.append(heading("Tensors", tally, selection, scope, search), scroll);
  refresh();

  return (title, wanted) => {
    [chosen, search.value, selection.textContent] = [wanted, "", `${clipped(title, 48)} ✕`];
    refresh();
    section.scrollIntoView({ behavior: "smooth", block: "nearest" });
  };
}

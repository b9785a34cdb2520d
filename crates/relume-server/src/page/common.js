// What every part of the page uses. Whatever the model or the server says is only ever set as text.

const $ = (selector) => document.querySelector(selector);
const [settings, input] = [$("#settings").elements, $("#ask").elements.text];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Each cell is shaded by its size. */
function table(columns, labels, rows) {
  const most = Math.max(...rows.flat().map(Math.abs)) || 1;
  const heading = (text) => element("th", {}, text);
  const cell = (value) => {
    const made = element("td", {}, value.toFixed(3));
    made.style.setProperty("--share", Math.abs(value) / most);
    return made;
  };
  const body = rows.map((row, index) => element("tr", {}, heading(labels[index]), ...row.map(cell)));
  return element("table", {}, element("tr", {}, ...["", ...columns].map(heading)), ...body);
}

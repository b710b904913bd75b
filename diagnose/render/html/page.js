// The script of the HTML report. It sorts a table when a heading is clicked, and filters the rows by the text in
// the table's search box. The class "n" marks a column of numbers, which the search ignores.
"use strict";

const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(table, heading) {
  const numeric = heading.classList.contains("n");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric && !("ascending" in heading.dataset);
  const body = table.tBodies[0];
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: numeric ? Number(cell.dataset.value) || 0 : cell.textContent };
  });
  const compare = numeric ? (a, b) => a - b : collator.compare;
  rows.sort((a, b) => (descending ? compare(b.key, a.key) : compare(a.key, b.key)));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

for (const table of document.querySelectorAll("table")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => sortBy(table, heading));
  }
}

for (const box of document.querySelectorAll("input[type=search]")) {
  const body = box.parentElement.querySelector("tbody");
  box.addEventListener("input", () => {
    const wanted = box.value.trim().toLowerCase();
    for (const row of body.rows) {
      row.hidden = !Array.from(row.cells).some(
        (cell) => !cell.classList.contains("n") && cell.textContent.toLowerCase().includes(wanted),
      );
    }
  });
}

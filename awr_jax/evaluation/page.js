const PAGE_SIZE = 200;

function setUpComparison(figure) {
  const slider = figure.querySelector(".slider");
  const panes = [...slider.querySelectorAll(".pane")];
  const images = panes.map((pane) => pane.querySelector("img"));
  const pictures = images.map(({ src, alt }) => ({ src, alt }));
  // Hidden range inputs hold the dividers' positions, and make them keyboard accessible.
  const dividers = [...slider.querySelectorAll("input")];

  // A divider pushes the others ahead of it, so the panes stay in the order of their labels.
  function moveDivider(movedIndex, position) {
    dividers.forEach((divider, index) => {
      if (index === movedIndex) divider.value = position;
      else divider.value = (index < movedIndex ? Math.min : Math.max)(divider.value, position);
      const percentage = `${divider.value}%`;
      divider.nextElementSibling.style.left = percentage;
      panes[index].style.setProperty("--end", percentage);
      panes[index + 1].style.setProperty("--start", percentage);
    });
  }

  dividers.forEach((divider, index) => {
    const handle = divider.nextElementSibling;
    divider.oninput = () => moveDivider(index, divider.valueAsNumber);
    handle.onpointerdown = (event) => handle.setPointerCapture(event.pointerId);
    handle.onpointermove = (event) => {
      if (!handle.hasPointerCapture(event.pointerId)) return;
      const bounds = slider.getBoundingClientRect();
      moveDivider(index, Math.round((100 * (event.clientX - bounds.left)) / bounds.width));
    };
  });

  figure.querySelectorAll("select").forEach((select, index) => {
    select.onchange = () => {
      Object.assign(images[index], pictures[select.selectedIndex]);
      panes[index].querySelector(".pane-label").textContent = images[index].alt;
    };
  });

  const enlarge = figure.querySelector(".enlarge");
  enlarge.onclick = slider.ondblclick = () => {
    enlarge.ariaPressed = figure.classList.toggle("enlarged");
    enlarge.textContent = enlarge.ariaPressed === "true" ? "Shrink" : "Enlarge";
    const viewport = slider.parentElement;
    viewport.scrollLeft = (viewport.scrollWidth - viewport.clientWidth) / 2;
    viewport.scrollIntoView({ block: "nearest" });
  };

  images[0].onload = () => {
    const aspect = images[0].naturalWidth / images[0].naturalHeight;
    (figure.closest("dialog") ?? figure).style.setProperty("--aspect", Math.min(Math.max(aspect, 0.5), 4));
  };
  if (images[0].naturalWidth) images[0].onload();
}

// Only the first rows are in the document, which keeps thousands of them responsive.
function setUpListing(listing) {
  const body = listing.querySelector("tbody");
  const [search, status, counter, more] = ["input", "select", "output", ".more"].map((selector) =>
    listing.querySelector(selector),
  );
  const headers = [...listing.querySelectorAll("th")];
  const collator = new Intl.Collator(undefined, { numeric: true });
  const allRows = [...body.rows];
  let matches = allRows;
  let limit = PAGE_SIZE;

  function renderRows() {
    const query = search.value.trim().toLowerCase();
    matches = allRows.filter(
      (row) =>
        (!status?.value || row.dataset.status === status.value) &&
        row.textContent.toLowerCase().includes(query),
    );
    body.replaceChildren(...matches.slice(0, limit));
    counter.value = `${body.rows.length} of ${matches.length} rows`;
    more.hidden = matches.length <= limit;
  }

  headers.forEach((header, column) => {
    header.querySelector("button").onclick = () => {
      const isText = header.classList.contains("text");
      const ascending = header.ariaSort ? header.ariaSort === "descending" : isText;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = ascending ? "ascending" : "descending";
      const getKey = ({ cells }) =>
        isText ? cells[column].textContent.trim() : parseFloat(cells[column].textContent);
      const keys = new Map(allRows.map((row) => [row, getKey(row)]));
      const compare = isText ? collator.compare : (first, second) => first - second;
      // A row without a number goes last in both directions.
      allRows.sort((...rows) => {
        const [first, second] = rows.map((row) => keys.get(row));
        const order = Number.isNaN(first) - Number.isNaN(second);
        return order || (ascending ? 1 : -1) * compare(first, second) || 0;
      });
      renderRows();
    };
  });

  search.oninput = renderRows;
  status?.addEventListener("change", renderRows);
  more.onclick = () => {
    limit += PAGE_SIZE;
    renderRows();
  };
  renderRows();
  return { initialRows: [...allRows], getMatches: () => matches };
}

// The restore report shows the selected file in one dialog, and loads its previews on demand.
function setUpViewer(dialog, { initialRows, getMatches }) {
  const [previous, next, close] = dialog.querySelectorAll("header button");
  const images = dialog.querySelectorAll("img");

  function showRow(row, sequence) {
    const rows = sequence.filter((other) => other.dataset.previews);
    const index = rows.indexOf(row);
    const [name, ...details] = [...row.cells].map((cell) => cell.textContent.trim());
    dialog.querySelector("h2").textContent = name;
    dialog.querySelector("header p").textContent = `${details.filter(Boolean).join(" · ")} levels`;
    row.dataset.previews.split(" ").forEach((uri, position) => (images[position].src = uri));
    for (const [button, neighbor] of [[previous, rows[index - 1]], [next, rows[index + 1]]]) {
      button.ariaDisabled = !neighbor;
      button.onclick = () => neighbor && showRow(neighbor, rows);
    }
    if (!dialog.open) dialog.showModal();
  }

  close.onclick = () => dialog.close();
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-row]");
    if (!button) return;
    const row = initialRows.find(({ id }) => id === button.dataset.row);
    showRow(row, button.closest("tr") ? getMatches() : initialRows);
  });
}

document.querySelectorAll(".comparison").forEach(setUpComparison);
const [listing] = [...document.querySelectorAll(".listing")].map(setUpListing);
document.querySelectorAll("dialog").forEach((dialog) => setUpViewer(dialog, listing));

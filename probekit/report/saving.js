// Saving charts and tables.
function download(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

const shownFigure = (section) => [...section.querySelectorAll("figure")].find((figure) => figure.offsetParent);

// The picture without what only this page needs.
function markup(figure) {
  const svg = figure.querySelector("svg").cloneNode(true);
  for (const strips of svg.querySelectorAll(".stops")) strips.remove();
  for (const mark of svg.querySelectorAll("[data-rows]")) mark.removeAttribute("data-rows");
  for (const name of ["style", "aria-hidden"]) svg.removeAttribute(name);
  return new XMLSerializer().serializeToString(svg);
}

const FORMATS = {
  svg: (figure) => new Blob([markup(figure)], { type: "image/svg+xml" }),
  csv: (holder) => new Blob([JSON.parse(holder.dataset.csv)], { type: "text/csv" }),
  async png(figure) {
    const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(markup(figure))}` });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: 2 * image.width, height: 2 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    return new Promise((done) => canvas.toBlob(done));
  },
};

for (const button of document.querySelectorAll(".save button")) {
  button.onclick = async () => {
    const section = button.closest("section");
    const words = `${section.querySelector("h2").textContent} ${section.querySelector("input:checked")?.value ?? ""}`;
    const name = (words.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["table"]).join("-").slice(0, 80);
    download(await FORMATS[button.value](shownFigure(section) ?? section), `${name}.${button.value}`);
  };
}

// Saving charts, and remembering which one of several the reader chose.
function download(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

const markup = (figure) => new XMLSerializer().serializeToString(figure.querySelector("svg"));
const FORMATS = {
  svg: (figure) => new Blob([markup(figure)], { type: "image/svg+xml" }),
  csv: (figure) => new Blob([figure.dataset.csv], { type: "text/csv" }),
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
    const figure = [...section.querySelectorAll("figure")].find((each) => each.offsetParent);
    const words = `${section.querySelector("h2").textContent} ${section.querySelector(":checked")?.value ?? ""}`;
    const name = words.toLowerCase().match(/[\p{L}\p{N}]+/gu).join("-").slice(0, 80);
    download(await FORMATS[button.value](figure), `${name}.${button.value}`);
  };
}

// A wide chart shrinks only so far, and then scrolls.
for (const svg of document.querySelectorAll("figure > svg")) svg.parentElement.style.setProperty("--least", `${0.7 * svg.getAttribute("width")}px`);

const radios = [...document.querySelectorAll(".pk-choice > input")];
function follow() {
  for (const radio of radios) if (address.read().get(`${radio.name}.shown`) === radio.value) radio.checked = true;
}
for (const radio of radios) radio.onchange = () => address.write(`${radio.name}.`, [["shown", radio.value]]);
addEventListener("hashchange", follow);
follow();

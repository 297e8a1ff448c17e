"use strict";
const MOST_ZOOM = 5000;

function drawAxis(figure) {
  const chart = figure.querySelector(".chart");
  const axis = figure.querySelector(".axis");
  const pixelsPerSecond = axis.clientWidth / Number(figure.dataset.seconds);
  const power = 10 ** Math.floor(Math.log10(80 / pixelsPerSecond));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power * pixelsPerSecond >= 80);
  // Only the ticks in view, of which there are a dozen at any zoom.
  const first = Math.floor(chart.scrollLeft / pixelsPerSecond / step);
  const ticks = Array.from({ length: Math.ceil(chart.clientWidth / 80) + 2 }, (_, index) => {
    const tick = document.createElement("span");
    tick.textContent = `${Number(((first + index) * step).toPrecision(10))} s`;
    tick.style.left = `${(first + index) * step * pixelsPerSecond}px`;
    return tick;
  });
  axis.replaceChildren(...ticks);
}

for (const figure of document.querySelectorAll("figure")) {
  const chart = figure.querySelector(".chart");
  const plot = figure.querySelector(".plot");
  let scale = 1;

  // What is under the pointer, at x, stays there.
  function zoom(factor, x) {
    const before = plot.getBoundingClientRect();
    scale = Math.min(Math.max(scale * factor, 1), MOST_ZOOM);
    plot.style.setProperty("--scale", scale);
    chart.scrollLeft += ((x - before.left) / before.width) * plot.clientWidth + plot.getBoundingClientRect().left - x;
    drawAxis(figure);
  }

  for (const button of figure.querySelectorAll("button")) {
    const middle = () => chart.getBoundingClientRect().left + chart.clientWidth / 2;
    button.addEventListener("click", () => zoom(Number(button.dataset.zoom), middle()));
  }
  chart.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) {
      event.preventDefault();
      zoom(2 ** (-event.deltaY / 200), event.clientX);
    }
  }, { passive: false });
  chart.addEventListener("scroll", () => drawAxis(figure));
  new ResizeObserver(() => drawAxis(figure)).observe(chart);
}

const tip = document.getElementById("tip");
document.addEventListener("mousemove", (event) => {
  const text = event.target.dataset?.tip;
  tip.hidden = !text;
  if (text) {
    tip.textContent = text;
    tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24), 0)}px`;
    tip.style.top = `${Math.max(Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8), 0)}px`;
  }
});

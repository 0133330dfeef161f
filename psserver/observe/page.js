// Swaps in a new page every two seconds. The ps has already made all text safe.
async function refresh() {
  let lost = false;
  try {
    const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(10000) });
    const next = new DOMParser().parseFromString(await reply.text(), "text/html");
    const main = next.querySelector("main");
    const scrolled = document.querySelector(".scroll")?.scrollLeft;
    if (!main) throw new Error(reply.statusText);
    if (getSelection().isCollapsed) {
      document.title = next.title;
      document.querySelector("main").replaceWith(main);
      document.querySelector(".scroll")?.scrollTo(scrolled, 0);
    }
  } catch {
    lost = true;
  }
  document.getElementById("lost").hidden = !lost;
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);

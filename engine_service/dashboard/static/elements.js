// Children that are strings become text nodes, so no name is ever read as markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const byId = (id) => document.getElementById(id);

export function debounced(action, delayMs) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delayMs);
  };
}


// The dashboard's address without its last slash, which a proxy may have put under a sub-path.
export const ROOT = new URL("..", import.meta.url).href.slice(0, -1);

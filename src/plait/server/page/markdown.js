// A little Markdown, as DOM nodes. Whatever a model writes ends up in text nodes: no markup, links or images.

const FENCE = /^(\s*)(`{3,})([^`]*)$/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+(.*)$/;
const HEADING = /^#{1,6}\s+(.*)$/;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function markdown(text) {
  const lines = text.split(/\r?\n/), blocks = [];
  const isProse = (line) => line.trim() && ![FENCE, ITEM, HEADING].some((start) => start.test(line));
  while (lines.length) {
    if (FENCE.test(lines[0])) blocks.push(codeBlock(lines));
    else if (ITEM.test(lines[0])) blocks.push(list(lines));
    else if (HEADING.test(lines[0])) blocks.push(element("h3", {}, ...inline(HEADING.exec(lines.shift())[1])));
    else if (isProse(lines[0])) blocks.push(element("p", {}, ...inline(takeWhile(lines, isProse).join("\n"))));
    else lines.shift();
  }
  return blocks;
}

function takeWhile(lines, wanted) {
  const end = lines.findIndex((line) => !wanted(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

// A fence that is still open, as it is while streaming, runs to the end.
function codeBlock(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.shift());
  const closing = new RegExp(`^\\s*${fence}+\\s*$`), margin = new RegExp(`^\\s{0,${indent.length}}`);
  const code = takeWhile(lines, (line) => !closing.test(line)).map((line) => line.replace(margin, ""));
  lines.shift();
  const caption = element("figcaption", {}, language.trim(), element("button", { className: "copy" }, "Copy"));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, code.join("\n"))));
}

function list(lines) {
  const [, indent, number] = ITEM.exec(lines[0]);
  const node = number ? element("ol", { start: Number(number) }) : element("ul");
  for (let item; (item = ITEM.exec(lines[0] ?? "")) && item[1].length >= indent.length; ) {
    if (item[1].length > indent.length) node.lastChild.append(list(lines));
    else if (Boolean(item[2]) !== Boolean(number)) break;
    else node.append(element("li", {}, ...inline(ITEM.exec(lines.shift())[3])));
  }
  return node;
}

function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*(?=\S)[^*\n]+\*\*)/).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return element("code", {}, part.slice(1, -1));
    return element("strong", {}, ...inline(part.slice(2, -2)));
  });
}

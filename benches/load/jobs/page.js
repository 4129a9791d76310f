const markdown = (await tools.t0({}))
  .replace(/<!--[^]*?-->/g, "")
  .replace(/<h(\d)>(.+?)<\/h\1>/g, (_, level, title) => `${"#".repeat(level)} ${title}`)
  .replace(/<a href="(.*?)">(.*?)<\/a>/g, "[$2]($1)")
  .replace(/<\/?\w+[^>]*>/g, "");
const counts = new Map();
for (const word of markdown.toLowerCase().match(/[a-z]{4,}/g)) counts.set(word, (counts.get(word) ?? 0) + 1);
text(`${markdown.length} ${counts.size}`);

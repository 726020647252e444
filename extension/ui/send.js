// Upload the selected gallery image to a Copyward panel. The file is unchanged, to keep its metadata.
async (tab, panel) => {
    const app = gradioApp();
    const gallery = app.querySelector(`#${tab}_gallery`);
    const image = gallery.querySelector(".selected img") ?? gallery.querySelector("img");
    if (!image) return;
    const content = await (await fetch(image.src)).blob();
    const name = decodeURIComponent(image.src).split(/%3F|\?/)[0].split(/[\\/]/).pop();
    const transfer = new DataTransfer();
    transfer.items.add(new File([content], name, {type: content.type}));

    const openTab = (selector, title) => [...app.querySelectorAll(`${selector} > .tab-nav > button`)]
        .find((button) => button.textContent.trim().toLowerCase() === title).click();
    openTab("#tabs", "copyward");
    openTab("#copyward_panels", panel);
    const uploadArea = app.querySelector(`#copyward_${panel}_files`);
    uploadArea.querySelector("button[aria-label='Clear']")?.click();
    await new Promise((resolve) => setTimeout(resolve, 100));
    const input = uploadArea.querySelector("input[type='file']");
    input.files = transfer.files;
    input.dispatchEvent(new Event("change", {bubbles: true}));
}

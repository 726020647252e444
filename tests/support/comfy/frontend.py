"""Drive ComfyUI's real front end in Chromium."""

import re
import time

from copyward.tests.support.comfy.client import (
    WEBSOCKET_TIMEOUT_SECONDS,
    ExecutionResult,
    InvalidGraphError,
)
from copyward.tests.support.hosts import PLUGIN_DIRECTORY_NAME

REPORT_TIMEOUT_SECONDS = 30


def open_frontend(comfy, chromium):
    """Return a `Frontend` on a new page, which can request only the URLs of `comfy`."""
    page = chromium.new_page(
        viewport={"width": 1920, "height": 1080},
        service_workers="block",
        reduced_motion="reduce",  # without a GPU, animations would starve the server
    )
    page.set_default_timeout(120_000)
    # A pattern, because a predicate would send each of the front end's files through Python.
    page.route(re.compile(f"^(?!{re.escape(comfy.url)}/)"), lambda route: route.abort())
    frontend = Frontend(comfy, page)
    frontend.load_page()
    return frontend


class Frontend:
    """A Playwright page that shows ComfyUI. `errors` collects its uncaught exceptions."""

    def __init__(self, comfy, page):
        self.comfy = comfy
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def load_workflow(self, workflow):
        """Open a saved workflow, given as parsed JSON."""
        self.page.evaluate("async workflow => { await app.loadGraphData(workflow) }", workflow)

    def browse_templates(self):
        """Open the template browser at Copyward's page, and return that dialog."""
        self._close_dialogs()
        self.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
        dialog = self._get_dialogs()
        dialog.get_by_text(PLUGIN_DIRECTORY_NAME).first.click()
        return dialog

    def open_template(self, name):
        """Open a template from the template browser, and return its node ids by title and type."""
        previous_node = self.page.evaluate_handle("app.graph.nodes[0]")
        self.browse_templates().get_by_alt_text(name).first.click()
        self.page.wait_for_function("old => (app.graph.nodes[0] ?? old) !== old", arg=previous_node)
        return self.page.evaluate(
            """() => Object.fromEntries(
                app.graph.nodes.flatMap(n => [[n.type, `${n.id}`], [n.title, `${n.id}`]]))"""
        )

    def refresh_file_lists(self):
        """Refresh the choices of the combo widgets, as the R key does."""
        self.page.evaluate("async () => { await app.refreshComboInNodes() }")

    def set_widgets(self, node_id, **values):
        self.page.evaluate(
            """([id, values]) => {
                const node = app.graph.getNodeById(id);
                for (const [name, value] of Object.entries(values)) {
                    const widget = node.widgets.find(widget => widget.name === name);
                    widget.value = value;
                    widget.callback?.(value, app.canvas, node);
                }
                app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState?.();
            }""",
            [str(node_id), values],
        )

    def replace_loader(self, node_id, class_type):
        """Replace a loader with a `class_type` node with the same outputs, keeping its links."""
        self.page.evaluate(
            """([id, type]) => {
                const [old, loader] = [app.graph.getNodeById(id), LiteGraph.createNode(type)];
                app.graph.add(loader);
                [loader.pos, loader.size] = [[...old.pos], [...old.size]];
                for (const link of [...app.graph.links.values()]) {
                    const target = app.graph.getNodeById(link.target_id);
                    if (link.origin_id == id) {
                        loader.connect(link.origin_slot, target, link.target_slot);
                    }
                }
                app.graph.remove(old);
            }""",
            [node_id, class_type],
        )

    def get_report_box(self, node_id):
        """Return the report element of a node in the graph or subgraph on the canvas."""
        return self.page.wait_for_function(
            """id => app.canvas.graph.getNodeById(id)?.widgets
                ?.find(widget => widget.name === 'report')?.element""",
            arg=str(node_id),
        ).as_element()

    def get_summaries(self, node_id):
        """Return the `level`, `label`, `heading` and `text` of each report that the node shows."""
        return self.get_report_box(node_id).evaluate(
            """box => [...box.querySelectorAll('section')].map(section => ({
                level: section.dataset.level,
                label: section.querySelector('small').textContent,
                heading: section.querySelector('strong').textContent,
                text: section.querySelector('p').textContent,
            }))"""
        )

    def wait_for_summaries(self, node_id, *headings):
        """Wait until the node shows reports with exactly these headings, and return them."""
        deadline = time.monotonic() + REPORT_TIMEOUT_SECONDS
        while True:
            summaries = self.get_summaries(node_id)
            if tuple(summary["heading"] for summary in summaries) == headings:
                return summaries
            assert time.monotonic() < deadline, f"Expected {headings}, got {summaries}"
            self.page.wait_for_timeout(100)

    def wait_for_report(self, node_id, text):
        """Wait until the node shows `text` in a report that is not marked as outdated."""
        self.page.wait_for_function(
            """([box, text]) => [...box.querySelectorAll('section:not(.outdated)')]
                .some(section => section.textContent.includes(text))""",
            arg=[self.get_report_box(node_id), text],
        )

    def set_renderer(self, renderer):
        """Switch the node renderer to "classic" or "nodes2"."""
        self.page.evaluate(
            "async value => { await app.extensionManager.setting.set(...value) }",
            ["Comfy.VueNodes.Enabled", renderer == "nodes2"],
        )

    def load_page(self):
        self.page.goto(self.comfy.url)
        # Start-up ends by opening a workflow, which would replace one that was loaded sooner.
        self.page.wait_for_function(
            """() => window.app?.extensionManager?.workflow?.activeWorkflow
                && !app.extensionManager.spinner"""
        )

    def open_blank_tab(self):
        self.page.evaluate("app.extensionManager.command.execute('Comfy.NewBlankWorkflow')")

    def get_tab_name(self):
        return self.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")

    def select_tab(self, name):
        """Click on the tab of the workflow with this name."""
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name
        )

    def convert_to_subgraph(self, node_id, title):
        """Move the node into a new subgraph, and return the id of the subgraph node."""
        return self.page.evaluate(
            """([id, title]) => {
                const inner = app.graph.getNodeById(id);
                const { node, subgraph } = app.graph.convertToSubgraph(new Set([inner]));
                node.title = subgraph.name = title;
                return `${node.id}`;
            }""",
            [str(node_id), title],
        )

    def add_instance(self, node_id, source_id):
        """Add another instance of a subgraph node, linked to the source. Return its id."""
        return self.page.evaluate(
            """([id, sourceId]) => {
                const original = app.graph.getNodeById(id);
                const node = LiteGraph.createNode(original.type);
                app.graph.add(node);
                node.title = original.title;
                node.pos = [original.pos[0] + 400, original.pos[1]];
                app.graph.getNodeById(sourceId).connect(0, node, 0);
                return `${node.id}`;
            }""",
            [str(node_id), str(source_id)],
        )

    def open_subgraph(self, node_id):
        """Enter the subgraph node, and return the ids of the nodes inside."""
        return self.page.evaluate(
            """id => {
                const node = app.canvas.graph.getNodeById(id);
                app.canvas.openSubgraph(node.subgraph, node);
                return node.subgraph.nodes.map(({ id }) => `${id}`);
            }""",
            str(node_id),
        )

    def load_api_graph(self, graph, name="graph"):
        self.page.evaluate(
            "async ([graph, name]) => { await app.loadApiJson(graph, name) }",
            [self.comfy.fill_defaults(graph), name],
        )

    def export_api_graph(self):
        return self._export_graph("output")

    def export_workflow(self):
        return self._export_graph("workflow")

    def queue_and_wait(self):
        return self.wait_for_run(self.queue_prompt())

    def queue_prompt(self):
        """Queue the active workflow, as the Run button does, and return the prompt id."""
        with self.page.expect_response(_is_queue_response) as response_info:
            self.page.evaluate("async () => { await app.queuePrompt(0, 1) }")
        if not response_info.value.ok or response_info.value.json()["node_errors"]:
            raise InvalidGraphError(response_info.value.text())
        return response_info.value.json()["prompt_id"]

    def wait_for_run(self, prompt_id):
        """Return the run's `ExecutionResult` once it ends. Previews go to the page instead."""
        for _ in range(WEBSOCKET_TIMEOUT_SECONDS * 5):
            self.page.wait_for_timeout(200)
            if history := self.comfy.get_history(prompt_id):
                return ExecutionResult(
                    self.comfy.base_directory, history, history["status"]["messages"]
                )
        raise TimeoutError(f"Prompt {prompt_id} did not end within {WEBSOCKET_TIMEOUT_SECONDS} s")

    def save_screenshot(self, path):
        """Close the dialogs, and save a screenshot of the whole graph to `path`."""
        self._close_dialogs()
        self.fit_view()
        self.page.screenshot(path=path)

    def fit_view(self):
        self.page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.FitView')")
        self.page.wait_for_timeout(1500)  # fitting is animated

    def _get_dialogs(self):
        # The preview of a hovered or focused tab has this role too, and Escape does not close it.
        not_popover = self.page.locator(":not([data-slot=popover-content])")
        return self.page.get_by_role("dialog").and_(not_popover)

    def _close_dialogs(self):
        for _ in self._get_dialogs().all():
            self.page.keyboard.press("Escape")
        self._get_dialogs().first.wait_for(state="hidden")

    def _export_graph(self, key):
        # Through JSON, as in a saved file: that drops undefined values and calls toJSON.
        script = "async key => JSON.parse(JSON.stringify((await app.graphToPrompt())[key]))"
        return self.page.evaluate(script, key)


def _is_queue_response(response):
    return response.request.method == "POST" and response.url.endswith("/prompt")

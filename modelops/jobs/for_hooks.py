"""All that `registry_hooks` may use of modelops, apart from its errors and the command line's plumbing."""

from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.base.progress import track
from modelops.base.refs import FileRef, VersionRef, check_alias, check_model_name, parse_ref
from modelops.base.text import counted, suggest, without_credentials
from modelops.base.yaml_text import YamlMap, load_yaml
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.reading import class_patterns
from modelops.engine.catalogue import Catalogue
from modelops.engine.parent_parameters import parents_in
from modelops.engine.plan import make_plan, parse_params, raise_all
from modelops.exports.features.batches import Batching
from modelops.exports.poses.chunks import Chunking
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.own_metrics import FUNCTION_FORM
from modelops.jobs.export import Destination, Exported, run_feature_export, run_pose_export
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.own_steps import OwnSteps
from modelops.jobs.plugins.recipes import Recipe, read_recipe, recipe_in
from modelops.jobs.pruners import Pruned
from modelops.jobs.request import Request, output_format_of
from modelops.jobs.source.other_parents import opening_parents, read_fit
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source, open_source
from modelops.jobs.transform import run_request
from modelops.records.job_key import job_key
from modelops.registry.artifacts.own_places import artifact_roots, fenced_to_source, widened_to_results
from modelops.registry.client.census import every_version
from modelops.registry.client.hook_tags import (
    OWN_PREFIX,
    HookOutcome,
    outcomes,
    output_tags,
    record_outcome,
    rules_behind,
)
from modelops.registry.client.local_server import listen, url_of
from modelops.registry.client.store import NotFoundError, Store, import_mlflow
from modelops.registry.client.tags import LAYOUT
from modelops.registry.client.versions import Version, aliases, children_of, find_version, get_version, search_versions
from modelops.registry.client.webhooks import NEEDS_SERVER, require_delivery, save_webhook
from modelops.registry.pages.addresses import version_address
from modelops.registry.publish.attempts import refresh_pages
from modelops.registry.runs import Run
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import locked

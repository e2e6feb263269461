"""All that `registry_hooks` may use of modelops, apart from its errors and the command line's plumbing."""

from modelops.core.catalogue import Catalogue
from modelops.core.checkpoint import UNKNOWN
from modelops.core.keys import job_key
from modelops.core.limits import MAX_SIDECAR_BYTES
from modelops.core.parents import parents_in
from modelops.core.plan import make_plan, parse_params, raise_all
from modelops.core.progress import track
from modelops.core.reading import class_patterns
from modelops.core.refs import FileRef, VersionRef, check_alias, check_model_name, parse_ref
from modelops.core.text import counted, suggest, without_credentials
from modelops.exports.features.batches import Batching
from modelops.exports.poses.chunks import Chunking
from modelops.formats.folders.sharding import Repack
from modelops.formats.yaml_text import YamlMap, load_yaml
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.export import Destination, Exported, run_feature_export, run_pose_export
from modelops.pipeline.own_metrics import FUNCTION_FORM
from modelops.pipeline.own_steps import OwnSteps
from modelops.pipeline.parents import opening_parents, read_fit
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.pruners import Pruned
from modelops.pipeline.recipes import Recipe, read_recipe, recipe_in
from modelops.pipeline.request import Request, repack_of
from modelops.pipeline.resolve import resolve
from modelops.pipeline.source import Source, open_source
from modelops.pipeline.transform import run_request
from modelops.registry.attempts import refresh_pages
from modelops.registry.census import every_version
from modelops.registry.hook_tags import (
    OWN_PREFIX,
    HookOutcome,
    outcomes,
    output_tags,
    record_outcome,
    rules_behind,
)
from modelops.registry.local_server import listen, url_of
from modelops.registry.own_places import artifact_roots, fenced_to_source, widened_to_results
from modelops.registry.pages.addresses import version_address
from modelops.registry.runs import Run
from modelops.registry.store import NotFoundError, Store, import_mlflow
from modelops.registry.tags import LAYOUT
from modelops.registry.versions import Version, aliases, children_of, find_version, get_version, search_versions
from modelops.registry.webhooks import NEEDS_SERVER, require_delivery, save_webhook
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import locked

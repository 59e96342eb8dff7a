"""A connector to run beside kvgraft's. It needs vLLM's handshake, as NIXL's does.

It has no state. For a request with `partner_claims` in its `vllm_xargs`, it says it loaded so many tokens.
"""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class PartnerConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    def get_handshake_metadata(self):
        return "the partner's"

    def set_xfer_handshake_metadata(self, metadata):
        assert metadata == {0: "the partner's"}, metadata

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        claimed = (request.sampling_params.extra_args or {}).get("partner_claims", 0)
        return max(claimed - num_computed_tokens, 0), False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def _nothing(self, *arguments, **more):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing

"""The protobuf messages of both protocols, built at run time under ML-Agents' own names.

A schema lists only the fields that we use, as "number name type", where [] means repeated. Enums
are declared as int32 and maps as repeated entries, which have the same wire format.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

STATUS_OK = 200  # header.status
RESET_COMMAND = 1  # CommandProto
EXTERNAL_BRAIN = 2  # BrainTypeProto
CONTINUOUS_SPACE = 1  # SpaceTypeProto

MAP_SCHEMA = {
    "AgentInfosEntry": "1 key string, 2 value ListAgentInfoProto",
    "ListAgentInfoProto": "1 value AgentInfoProto[]",
    "AgentActionsEntry": "1 key string, 2 value ListAgentActionProto",
    "ListAgentActionProto": "1 value AgentActionProto[]",
}
API_V4_SCHEMA = MAP_SCHEMA | {  # As in unityagents 0.4.0.
    "UnityMessage": "1 header Header, 2 unity_output UnityOutput, 3 unity_input UnityInput",
    "Header": "1 status int32",
    "UnityOutput": """1 rl_output UnityRLOutput,
        2 rl_initialization_output UnityRLInitializationOutput""",
    "UnityRLInitializationOutput": "2 version string, 5 brain_parameters BrainParametersProto[]",
    "BrainParametersProto": """1 vector_observation_size int32,
        2 num_stacked_vector_observations int32, 3 vector_action_size int32,
        6 vector_action_space_type int32, 8 brain_name string, 9 brain_type int32""",
    "UnityRLOutput": "1 global_done bool, 2 agentInfos AgentInfosEntry[]",
    "AgentInfoProto": """1 stacked_vector_observation float[], 7 reward float, 8 done bool,
        9 max_step_reached bool, 10 id int32""",
    "UnityInput": "1 rl_input UnityRLInput, 2 rl_initialization_input UnityRLInitializationInput",
    "UnityRLInitializationInput": "1 seed int32",
    "UnityRLInput": "1 agent_actions AgentActionsEntry[], 3 is_training bool, 4 command int32",
    "AgentActionProto": "1 vector_actions float[]",
}
API_V1_SCHEMA = MAP_SCHEMA | {  # As in mlagents-envs 0.28.0. Deprecated fields serve API 1.0-1.2.
    "UnityMessageProto": """1 header HeaderProto, 2 unity_output UnityOutputProto,
        3 unity_input UnityInputProto""",
    "HeaderProto": "1 status int32",
    "UnityOutputProto": """1 rl_output UnityRLOutputProto,
        2 rl_initialization_output UnityRLInitializationOutputProto""",
    "UnityRLInitializationOutputProto": """2 communication_version string,
        5 brain_parameters BrainParametersProto[]""",
    "BrainParametersProto": """3 vector_action_size_deprecated int32[],
        6 vector_action_space_type_deprecated int32, 7 brain_name string,
        9 action_spec ActionSpecProto""",
    "ActionSpecProto": "1 num_continuous_actions int32, 3 discrete_branch_sizes int32[]",
    "UnityRLOutputProto": "2 agentInfos AgentInfosEntry[], 3 side_channel bytes",
    "AgentInfoProto": """7 reward float, 8 done bool, 9 max_step_reached bool, 10 id int32,
        11 action_mask bool[], 13 observations ObservationProto[], 14 group_id int32,
        15 group_reward float""",
    "ObservationProto": "1 shape int32[], 4 float_data FloatData",
    "FloatData": "1 data float[]",
    "UnityInputProto": """1 rl_input UnityRLInputProto,
        2 rl_initialization_input UnityRLInitializationInputProto""",
    "UnityRLInitializationInputProto": """1 seed int32, 2 communication_version string,
        3 package_version string, 4 capabilities UnityRLCapabilitiesProto, 5 num_areas int32""",
    "UnityRLCapabilitiesProto": """1 baseRLCapabilities bool, 2 concatenatedPngObservations bool,
        3 compressedChannelMapping bool, 4 hybridActions bool, 6 variableLengthObservation bool,
        7 multiAgentGroups bool""",
    "UnityRLInputProto": """1 agent_actions AgentActionsEntry[], 4 command int32,
        5 side_channel bytes""",
    "AgentActionProto": """1 vector_actions_deprecated float[], 6 continuous_actions float[],
        7 discrete_actions int32[]""",
}


def build_message_class(schema: dict[str, str], root_name: str) -> Any:
    """Return the Python class of the message `root_name`."""
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="unity.proto", syntax="proto3")
    for message_name, declarations in schema.items():
        message = file.message_type.add(name=message_name)
        for number, name, field_type in map(str.split, declarations.split(",")):
            label = "LABEL_REPEATED" if field_type.endswith("[]") else "LABEL_OPTIONAL"
            field = message.field.add(name=name, number=int(number), label=label)
            type_name = field_type.removesuffix("[]")
            if type_name in schema:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()  # A private pool cannot clash with mlagents-envs.
    pool.Add(file)
    descriptor = pool.FindMessageTypeByName(root_name)
    if hasattr(message_factory, "GetMessageClass"):  # protobuf 4.22 and later.
        return message_factory.GetMessageClass(descriptor)
    return message_factory.MessageFactory(pool).GetPrototype(descriptor)


UnityMessage = build_message_class(API_V4_SCHEMA, "UnityMessage")
UnityMessageProto = build_message_class(API_V1_SCHEMA, "UnityMessageProto")

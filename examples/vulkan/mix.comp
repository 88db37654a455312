// Built by: glslang -V --target-env vulkan1.2 mix.comp -o mix.spv
#version 460
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 128) in;
layout(buffer_reference, std430) buffer Words { uint at[]; };
layout(push_constant) uniform Arguments { Words target; Words source; };

void main() {
    uint index = gl_GlobalInvocationID.x;
    target.at[index] = target.at[index] * 31u + source.at[index];
}

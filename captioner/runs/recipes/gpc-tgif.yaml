# Chen et al. (2021) on TGIF. The paper gives no epochs, frames, cut-off, regularisation or decoding: those are our
# choices. It needs --backbone FOLDER, with the I3D that `captioner convert-i3d` wrote.
version: 1
model: lstm
objective: gpc
backbone: null
num_frames: 32
image_size: 224
resize: longest_side
batch_size: 64
learning_rate: 1.0e-5
rl_learning_rate: 1.0e-5
lr_scheduler_type: constant
warmup_steps: 0
weight_decay: 0.0
label_smoothing_factor: 0.0
temperature: 1.0
m_l: 2
m_m: 2
m_h: 1
xe_epochs: 50
rl_epochs: 50
min_count: 5
uncaptioned: 0
architecture: {shared_embedding: false, feature_dropout: 0.0, embedding_dropout: 0.0, dropout: 0.5}
decoding: {num_beams: 5, length_penalty: 0.0}

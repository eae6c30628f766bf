import torch
import probekit as pk

net = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))  # a table of order 1
rows = torch.randint(50, (16, 33))
mask = pk.intervention("mask_low", site="0", order=1, threshold=8)
with pk.wrap(net).intervene(mask, data=rows):
    logits = net(rows[:, :-1])  # your training loop goes here
